{{- range $role := include "ekiden.roles" . | splitList " " }}
{{- $own := get $.Values $role }}
{{- $worker := ne $role "router" }}
{{- $probed := $worker | ternary "metrics" (print "http, scheme: " (include "ekiden.scheme" $ | upper)) }}
{{- $tls := include "ekiden.tlsMounts" (list $ $role) | fromJson }}
{{- $secrets := dict "EKIDEN_REDIS" "redisUrl" "HF_TOKEN" "hfToken" "EKIDEN_CLUSTER_SECRET" "clusterSecret" }}
{{- if not $worker }}{{ $_ := set $secrets "EKIDEN_API_KEY" "apiKey" }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ekiden.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  strategy:
    {{- if $own.strategy }}
    {{- toYaml $own.strategy | nindent 4 }}
    {{- else if and $worker (eq $.Values.device "cuda") }}
    # Without a spare GPU, an extra pod would wait for ever.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "ekiden.selector" (list $ $role) | nindent 6 }}
  template:
    metadata: {{- include "ekiden.podMetadata" (list $ $role $secrets) | nindent 6 }}
    spec:
      {{- include "ekiden.podSpec" (list $ $own) | nindent 6 }}
      {{- if and $worker $.Values.runtimeClassName }}
      runtimeClassName: {{ quote $.Values.runtimeClassName }}
      {{- end }}
      terminationGracePeriodSeconds: {{ include "ekiden.graceSeconds" (list $ $role) }}
      containers:
        - name: {{ $role }}
          image: {{ include "ekiden.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          {{- if $worker }}
          command: [ekiden, {{ $role }}]
          ports:
            - {name: grpc, containerPort: 9000}
            - {name: metrics, containerPort: 9400}
          {{- else }}
          # Every address of the pod's family, as kubectl port-forward calls its loopback.
          command:
            - sh
            - -c
            - 'case "$POD_IP" in *:*) all=:: ;; *) all=0.0.0.0 ;; esac; exec ekiden router --host "$all"'
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          lifecycle:
            # SIGTERM closes the ports, so the pod must first have left its Service.
            preStop:
              exec:
                command: [sleep, "5"]
          {{- end }}
          env:
            {{- include "ekiden.roleEnv" (list $ $role) | trim | nindent 12 }}
            {{- include "ekiden.secretEnv" (list $ $secrets) | trim | nindent 12 }}
          startupProbe:
            httpGet: {path: /live, port: {{ $probed }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $.Values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: {{ $worker | ternary "/health" "/ready" }}, port: {{ $probed }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: {{ $probed }}}
            periodSeconds: 10
            timeoutSeconds: 10
          resources: {{- include "ekiden.resources" (list $ $role) | nindent 12 }}
          securityContext: {{- include "ekiden.containerSecurity" (and $worker $.Values.rdma.resources) | nindent 12 }}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            {{- range $kind, $_ := $tls }}
            - {name: {{ $kind }}-tls, mountPath: /tls/{{ $kind }}, readOnly: true}
            {{- end }}
            {{- if $worker }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
      volumes:
        - name: models
          {{- $.Values.modelCache.volume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: tmp
          emptyDir: {}
        {{- range $kind, $secret := $tls }}
        - name: {{ $kind }}-tls
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
        {{- if $worker }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote $.Values.shmSize }}}
        {{- end }}
{{- end }}
