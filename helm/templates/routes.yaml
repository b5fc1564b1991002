{{- /* Only /v1 is let in: the other HTTP routes need no key. */}}
{{- $service := print (include "ekiden.name" .) "-router" }}
{{- if .Values.ingress.enabled }}
{{- with .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "ekiden.metadata" (list $ "router") | nindent 2 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - secretName: {{ quote .tlsSecret }}
      {{- with .host }}
      hosts: [{{ quote . }}]
      {{- end }}
  {{- end }}
  rules:
    - http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ $service }}, port: {name: http}}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
{{- if .Values.httpRoute.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "ekiden.metadata" (list . "router") | nindent 2 }}
spec:
  {{- omit .Values.httpRoute "enabled" | toYaml | nindent 2 }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      # No limit, or a gateway's default would cut long answers off.
      timeouts: {request: 0s}
      backendRefs:
        - {name: {{ $service }}, port: 8000}
{{- end }}
{{- if .Values.grpcRoute.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata: {{- include "ekiden.metadata" (list . "router") | nindent 2 }}
spec:
  {{- pick .Values.grpcRoute "parentRefs" "hostnames" | toYaml | nindent 2 }}
  rules:
    - backendRefs:
        - {name: {{ $service }}, port: 50051}
{{- $policy := dig "backendTrafficPolicy" "auto" .Values.grpcRoute | toString }}
{{- if eq $policy "auto" | ternary (.Capabilities.APIVersions.Has "gateway.envoyproxy.io/v1alpha1/BackendTrafficPolicy") (eq $policy "true") }}
---
# A GRPCRoute has no timeout of its own to turn off, and Envoy Gateway would cut a stream after 15 s.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {{- include "ekiden.metadata" (list . "router") | nindent 2 }}
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: GRPCRoute, name: {{ $service }}}
  # Or it would replace the Gateway's own policy, with any rate limits.
  mergeType: StrategicMerge
  timeout:
    http: {requestTimeout: 0s}
{{- end }}
{{- end }}
