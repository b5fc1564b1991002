{{- with include "ekiden.secrets" . | fromJson }}
apiVersion: v1
kind: Secret
metadata: {{- include "ekiden.metadata" (list $ "secrets") | nindent 2 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
