{{- if .Values.networkPolicy.enabled }}
{{- /* Ports are numbers here, as some network plugins do not know them by name. */}}
{{- $workers := include "ekiden.anyOf" (list . "prefill" "decode" "encoder") }}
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
    # On any port, as UCX picks its own.
    - from:
        - podSelector: {{- $workers | nindent 12 }}
    - ports: [{port: 9000}]
      from:
        - podSelector: {{- include "ekiden.anyOf" (list . "router") | nindent 12 }}
    - ports: [{port: 9400}]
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
      from:
        - podSelector: {{- include "ekiden.anyOf" (list . "router" "prefill" "decode" "encoder") | nindent 12 }}
{{- end }}
{{- end }}
