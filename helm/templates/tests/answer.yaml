apiVersion: v1
kind: Pod
metadata:
  {{- include "ekiden.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "ekiden.podSpec" (list . (pick .Values.router "nodeSelector" "tolerations")) | nindent 2 }}
  {{- include "ekiden.podAccount" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "ekiden.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command:
        - python
        - -c
        - | {{- .Files.Get "files/ask.py" | trim | nindent 10 }}
      env:
        - {name: ROUTER, value: "{{ include "ekiden.scheme" . }}://{{ include "ekiden.name" . }}-router:8000"}
        - {name: ROLES, value: {{ include "ekiden.workerRoles" . }}}
        {{- if include "ekiden.tlsSecret" (list . "gateway") }}
        - name: CERTIFICATE
          valueFrom:
            secretKeyRef: {name: {{ include "ekiden.tlsSecret" (list . "gateway") | quote }}, key: tls.crt}
        {{- end }}
        {{- include "ekiden.secretEnv" (list . (dict "EKIDEN_API_KEY" "apiKey" "EKIDEN_CLUSTER_SECRET" "clusterSecret")) | trim | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
      securityContext: {{- include "ekiden.containerSecurity" false | nindent 8 }}
