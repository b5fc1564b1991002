{{- if .Values.networkPolicy.enabled }}
{{- /* Ports are numbers here, as some network plugins do not know them by name. */}}
{{- $components := list "prefill" "decode" "encoder" "colocated" "prefill-follower" "decode-follower" }}
{{- $workers := include "ekiden.anyOf" (prepend $components .) }}
{{- $grpc := list }}
{{- $metrics := list }}
{{- range include "ekiden.components" . | splitList " " | rest }}
  {{- $ports := include "ekiden.ports" (list $ .) | fromJson }}
  {{- range $ports.grpc }}{{ $grpc = append $grpc (dict "port" .) }}{{ end }}
  {{- $metrics = append $metrics (dict "port" $ports.metrics) }}
{{- end }}
{{- $clients := .Values.networkPolicy.from }}
{{- /* An empty podSelector is every pod of this namespace. */}}
{{- if and (not $clients) (include "ekiden.isPrivate" .) }}{{ $clients = list (dict "podSelector" dict) }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "ekiden.metadata" (list . "workers") | nindent 2 }}
spec:
  podSelector: {{- $workers | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    # On any port, as NIXL and NCCL pick their own.
    - from:
        - podSelector: {{- $workers | nindent 12 }}
    - ports: {{ uniq $grpc | toJson }}
      from:
        - podSelector: {{- include "ekiden.anyOf" (list . "router") | nindent 12 }}
    - ports: {{ uniq $metrics | toJson }}
      {{- with $clients }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "ekiden.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector: {{- include "ekiden.anyOf" (list . "router") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      {{- with $clients }}
      from:
        - podSelector: {{- include "ekiden.anyOf" (list $ "test") | nindent 12 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if include "ekiden.bundlesRedis" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "ekiden.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector: {{- include "ekiden.anyOf" (list . "redis") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      {{- /* Workers on their nodes' network have no pod's address, and plugins differ in the one that they show. */}}
      {{- if not (.Values.hostNetwork).enabled }}
      from:
        - podSelector: {{- include "ekiden.anyOf" (concat (list . "router") $components) | nindent 12 }}
      {{- end }}
{{- end }}
{{- end }}
