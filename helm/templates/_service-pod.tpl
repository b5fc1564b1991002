{{/*
Takes (list $ component host), and gives the template of a pod that runs Ekiden. `host` is empty unless the pod is one of
a worker's several. It then has `env` and `labels` to add, and in a follower `leader`: the leader's name, for a shell.
*/}}
{{- define "ekiden.servicePod" -}}
{{- $ := first . }}
{{- $component := index . 1 }}
{{- $host := last . }}
{{- $of := list $ $component }}
{{- $own := get $.Values $component }}
{{- $worker := ne $component "router" }}
{{- $tls := include "ekiden.tlsMounts" $of | fromJson }}
{{- $secrets := dict "EKIDEN_REDIS" "redisUrl" "HF_TOKEN" "hfToken" "EKIDEN_CLUSTER_SECRET" "clusterSecret" }}
{{- if not $worker }}{{ $_ := set $secrets "EKIDEN_API_KEY" "apiKey" }}{{ end }}
{{- $extra := dict }}
{{- range list "initContainers" "extraVolumes" "extraVolumeMounts" }}
  {{- $_ := set $extra . (concat (get $.Values . | default list) (get $own . | default list)) }}
{{- end }}
{{- $described := dict "podAnnotations" $own.podAnnotations "podLabels" (merge (dict) ($host.labels | default dict) ($own.podLabels | default dict)) -}}
metadata: {{- include "ekiden.podMetadata" (list $ (print $component (empty $host.leader | ternary "" "-follower")) $described $secrets) | nindent 2 }}
spec:
  {{- include "ekiden.podSpec" (list $ $own) | nindent 2 }}
  {{- include "ekiden.podAccount" $ | nindent 2 }}
  {{- if and $worker $.Values.runtimeClassName }}
  runtimeClassName: {{ quote $.Values.runtimeClassName }}
  {{- end }}
  {{- if and $worker ($.Values.hostNetwork).enabled }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  terminationGracePeriodSeconds: {{ include "ekiden.graceSeconds" $of }}
  {{- with $extra.initContainers }}
  initContainers:
    {{- range . }}
    {{- $container := dict "securityContext" (include "ekiden.containerSecurity" false | fromYaml) }}
    {{- if not .image }}{{ $container = merge $container (dict "image" (include "ekiden.image" $) "imagePullPolicy" $.Values.image.pullPolicy) }}{{ end }}
    {{- range $key, $value := . }}{{ $_ := set $container $key $value }}{{ end }}
    - {{ toJson $container }}
    {{- end }}
  {{- end }}
  containers:
    - name: {{ $component }}
      image: {{ include "ekiden.image" $ | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      {{- include ($worker | ternary "ekiden.workerProcess" "ekiden.routerProcess") . | nindent 6 }}
      env:
        {{- print (include "ekiden.serviceEnv" $of) (include "ekiden.env" $host.env) | trim | nindent 8 }}
        {{- include "ekiden.secretEnv" (list $ $secrets) | trim | nindent 8 }}
      resources: {{- include "ekiden.resources" $of | nindent 8 }}
      securityContext: {{- include "ekiden.containerSecurity" (and $worker $.Values.rdma.resources) | nindent 8 }}
      volumeMounts:
        - {name: models, mountPath: /models}
        - {name: tmp, mountPath: /tmp}
        {{- range $kind, $_ := $tls }}
        - {name: {{ $kind }}-tls, mountPath: /tls/{{ $kind }}, readOnly: true}
        {{- end }}
        {{- if $worker }}
        - {name: shm, mountPath: /dev/shm}
        {{- end }}
        {{- range $extra.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: models
      {{- $.Values.modelCache.volume | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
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
    {{- range $extra.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{/* This and the next take the same, and give the container's command, ports and probes. */}}
{{- define "ekiden.routerProcess" -}}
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
{{ include "ekiden.probes" (list (first .) (print "http, scheme: " (include "ekiden.scheme" (first .) | upper)) "/live" "/ready") }}
{{- end }}

{{- define "ekiden.workerProcess" -}}
{{- $component := index . 1 }}
{{- $host := last . }}
{{- $ports := include "ekiden.ports" (initial .) | fromJson -}}
ports:
  - {name: grpc, containerPort: {{ first $ports.grpc }}}
  - {name: metrics, containerPort: {{ $ports.metrics }}}
  {{- if $host }}
  - {name: ranks, containerPort: {{ $ports.ranks }}}
  {{- end }}
{{- if $host.leader }}
command: [sh, -c, 'exec ekiden {{ $component }} --tp-leader "{{ $host.leader }}:{{ $ports.ranks }}"']
# It is ready while its leader is, so that rollouts and evictions take one whole worker at a time. It needs no other
# probe, as it exits when its leader does.
readinessProbe:
  exec:
    command:
      - sh
      - -c
      - exec python -ISc "$0" "{{ $host.leader }}"
      - |
        import http.client, sys
        leader = http.client.HTTPConnection(sys.argv[1], {{ $ports.metrics }}, timeout=4)
        leader.request("GET", "/health")
        sys.exit(leader.getresponse().status != 200)
  periodSeconds: 5
  timeoutSeconds: 10
{{- else if eq $component "colocated" }}
# One container, as the device plugin shows each container only its own GPUs, and CUDA IPC needs to see both ends.
command: [ekiden, workers]
{{ include "ekiden.probes" (list (first .) "metrics" "/health" "/health") }}
{{- else }}
command: [ekiden, {{ $component }}{{ if $host }}, --tp-leader, ":{{ $ports.ranks }}"{{ end }}]
{{ include "ekiden.probes" (list (first .) "metrics" "/live" "/health") }}
{{- end }}
{{- end }}

{{/* Takes (list $ port startupPath readinessPath). */}}
{{- define "ekiden.probes" -}}
startupProbe:
  httpGet: {path: {{ index . 2 }}, port: {{ index . 1 }}}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add (first .).Values.startupSeconds 4) 5 }}
readinessProbe:
  httpGet: {path: {{ last . }}, port: {{ index . 1 }}}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /live, port: {{ index . 1 }}}
  periodSeconds: 10
  timeoutSeconds: 10
{{- end }}
