{{- /* Refuses values that are wrong only together, which the schema could not explain. */}}
{{- $places := dict "env" .Values.env }}
{{- $labels := dict "commonLabels" .Values.commonLabels "redis.podLabels" .Values.redis.podLabels }}
{{- range $role := list "router" "prefill" "decode" "encoder" "colocated" }}
  {{- $own := get $.Values $role | default dict }}
  {{- $_ := set $places (print $role ".env") $own.env }}
  {{- $_ := set $labels (print $role ".podLabels") $own.podLabels }}
  {{- if and ($own.autoscaling).enabled (or (not $own.replicas) (gt (int $own.replicas) (int $own.autoscaling.maxReplicas))) }}
    {{- fail (printf "with autoscaling, %[1]s.replicas is the minimum, and must be from 1 to %[1]s.autoscaling.maxReplicas" $role) }}
  {{- end }}
{{- end }}
{{- range $place, $given := $labels }}
  {{- range $name, $_ := $given }}
    {{- if regexMatch "^(app.kubernetes.io/(name|instance|component|version|managed-by)|helm.sh/chart|ekiden/host-index)$" $name }}
      {{- fail (printf "%s has %s, which the chart sets" $place $name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if (.Values.encoder).hostCache }}{{ fail "encoder.hostCache is set, but only prefill and decode have a host cache" }}{{ end }}
{{- with .Values.serviceAccount }}
  {{- if and .annotations (not .create) }}{{ fail "serviceAccount.annotations needs serviceAccount.create" }}{{ end }}
{{- end }}

{{- $owners := dict
  "EKIDEN_MODEL" "model" "EKIDEN_DEVICE" "device" "EKIDEN_DTYPE" "dtype" "EKIDEN_KV_CACHE_DTYPE" "kvCacheDtype" "EKIDEN_MAX_MODEL_LEN" "maxModelLen" "EKIDEN_TP" "tp"
  "EKIDEN_PREFILL_TP" "prefill.tp" "EKIDEN_DECODE_TP" "decode.tp" "EKIDEN_TP_SLICES" "tpSlices" "EKIDEN_ENABLE_EXPERT_PARALLEL" "expertParallel"
  "EKIDEN_MAX_IMAGE_TOKENS" "maxImageTokens" "EKIDEN_MEMORY" "the role's memory" "EKIDEN_IMAGE_HOSTS" "router.imageHosts"
  "EKIDEN_HOST_CACHE" "the role's hostCache" "EKIDEN_HANDOFF" "router.handoff" "EKIDEN_DRAFT" "draft" "EKIDEN_DRAFT_TOKENS" "draftTokens"
  "EKIDEN_REDIS" "redis.url" "EKIDEN_API_KEY" "apiKey" "HF_TOKEN" "hfToken" "EKIDEN_CLUSTER_SECRET" "clusterSecret"
  "EKIDEN_TLS_CERT" "tls.gateway" "EKIDEN_TLS_KEY" "tls.gateway" "EKIDEN_CLUSTER_TLS" "tls.workers" "EKIDEN_ANONYMOUS" "anonymous"
  "EKIDEN_NIXL_BACKEND" "nixlBackend" "EKIDEN_TP_HOSTS" "nodesPerWorker" "EKIDEN_TP_HOST_INDEX" "nodesPerWorker" "EKIDEN_TP_LEADER" "nodesPerWorker"
  "EKIDEN_PREFILL" "prefill.replicas" "EKIDEN_DECODE" "decode.replicas" "EKIDEN_ENCODER" "encoder.replicas"
  "EKIDEN_HOST" "" "EKIDEN_PORT" "" "EKIDEN_GRPC_PORT" "" "EKIDEN_METRICS_PORT" "" "POD_IP" ""
}}
{{- range $place, $env := $places }}
  {{- range $name, $_ := $env }}
    {{- if hasKey $owners $name }}
      {{- $advice := get $owners $name | empty | ternary "its Services and probes depend on it" (print "use " (get $owners $name)) }}
      {{- fail (printf "%s has %s, which the chart sets: %s" $place $name $advice) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $key, $given := dict "hfToken" .Values.hfToken "apiKey" .Values.apiKey "clusterSecret" .Values.clusterSecret "redisUrl" .Values.redis.url }}
  {{- if and $given (get $.Values.existingSecrets $key) }}
    {{- fail (printf "give %s or existingSecrets.%s, not both" (replace "Url" ".url" $key) $key) }}
  {{- end }}
{{- end }}
{{- if and .Values.redis.password (not (include "ekiden.bundlesRedis" .)) }}
  {{- fail "redis.password is for the bundled Redis: put the password of your own in its URL" }}
{{- end }}

{{- range $route := list "httpRoute" "grpcRoute" }}
  {{- if and (get $.Values $route).enabled (not (get $.Values $route).parentRefs) }}
    {{- fail (printf "%s.parentRefs must name a Gateway" $route) }}
  {{- end }}
{{- end }}
{{- if include "ekiden.isPrivate" . }}
  {{- $openings := dict "service.type" (ne .Values.service.type "ClusterIP") "networkPolicy.enabled: false" (not .Values.networkPolicy.enabled) }}
  {{- range list "ingress" "httpRoute" "grpcRoute" }}{{ $_ := set $openings . (get $.Values .).enabled }}{{ end }}
  {{- range .Values.networkPolicy.from }}
    {{- if or (hasKey . "namespaceSelector") (hasKey . "ipBlock") }}{{ $_ := set $openings "networkPolicy.from" true }}{{ end }}
  {{- end }}
  {{- range $value, $opens := $openings }}
    {{- if $opens }}
      {{- fail (printf "%s opens the routers beyond their namespace, and they ask for no key: set apiKey or existingSecrets.apiKey, or else anonymous: true" $value) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and .Values.monitoring.alerts (not .Values.monitoring.serviceMonitor) }}
  {{- fail "monitoring.alerts needs monitoring.serviceMonitor, which sets the job label that the rules select" }}
{{- end }}
