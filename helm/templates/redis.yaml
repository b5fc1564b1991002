{{- if include "ekiden.bundlesRedis" . }}
{{- $secrets := dict "REDIS_PASSWORD" "redisPassword" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ekiden.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each know only some of the workers.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "ekiden.selector" (list . "redis") | nindent 6 }}
  template:
    metadata: {{- include "ekiden.podMetadata" (list . "redis" .Values.redis $secrets) | nindent 6 }}
    spec:
      {{- include "ekiden.podSpec" (list . .Values.redis) | nindent 6 }}
      {{- include "ekiden.podAccount" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          # Nothing is saved, as workers register again every second.
          command: [redis-server, --bind, $(POD_IP), --port, "6379", --save, "", --requirepass, $(REDIS_PASSWORD)]
          ports:
            - {name: redis, containerPort: 6379}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "ekiden.secretEnv" (list . $secrets) | trim | nindent 12 }}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          securityContext: {{- include "ekiden.containerSecurity" false | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "ekiden.metadata" (list . "redis") | nindent 2 }}
spec:
  selector: {{- include "ekiden.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
