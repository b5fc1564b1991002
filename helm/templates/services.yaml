apiVersion: v1
kind: Service
metadata:
  {{- include "ekiden.metadata" (list . "router") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "ekiden.selector" (list . "router") | nindent 4 }}
  ports:
    {{- if include "ekiden.tlsSecret" (list . "gateway") }}
    - {name: http, port: 8000, targetPort: http, appProtocol: https}
    - {name: grpc, port: 50051, targetPort: grpc}
    {{- else }}
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
---
# For gRPC clients that balance their calls: its name resolves to every router that is ready.
apiVersion: v1
kind: Service
metadata: {{- include "ekiden.metadata" (list . "routers") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "ekiden.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
{{- range $role := include "ekiden.components" . | splitList " " | rest }}
---
# For scrapers only: routers and peers find a worker in Redis.
apiVersion: v1
kind: Service
metadata: {{- include "ekiden.metadata" (list $ $role) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "ekiden.selector" (list $ $role) | nindent 4 }}
  ports:
    - {name: metrics, port: 9400, targetPort: metrics}
{{- end }}
