{{/* The time to stop, the variables and the resources of a pod that runs Ekiden. Each takes (list $ component). */}}

{{/*
A router must finish its streams. A worker can hand them over, and until it has, it keeps its GPU from the pod that
replaces it.
*/}}
{{- define "ekiden.graceSeconds" -}}
{{- $ := first . }}
{{- $env := merge dict ((get $.Values (last .)).env | default dict) ($.Values.env | default dict) }}
{{- $seconds := int $.Values.terminationGracePeriodSeconds }}
{{- or (eq (last .) "router") (hasKey $env "EKIDEN_DRAIN_SECONDS") | ternary $seconds (min $seconds 30) }}
{{- end }}

{{- define "ekiden.serviceEnv" -}}
{{- $ := first . }}
{{- $own := get $.Values (last .) }}
{{- $podIP := dict "fieldRef" (dict "fieldPath" "status.podIP") }}
{{- /* torch asks for the user's name, which an arbitrary uid lacks. Triton keeps its kernels under HOME. */}}
{{- $env := dict "HOME" "/tmp" "USER" "ekiden" "HF_HUB_CACHE" "/models/hub" "EKIDEN_MODEL" $.Values.model }}
{{- $_ := set $env "EKIDEN_DRAIN_SECONDS" (sub (include "ekiden.graceSeconds" .) 10) }}
{{- $optional := dict }}
{{- if eq (last .) "router" }}
  {{- $env = merge $env (dict "POD_IP" $podIP "EKIDEN_PORT" 8000 "EKIDEN_GRPC_PORT" 50051) }}
  {{- $optional = dict "EKIDEN_IMAGE_HOSTS" (join "," $own.imageHosts) "EKIDEN_HANDOFF" $own.handoff }}
  {{- $_ := set $optional "EKIDEN_SERVED_MODEL_NAME" (join "\n" $.Values.servedModelNames) }}
  {{- /* Without a key, it is the NetworkPolicy that keeps other namespaces out. */}}
  {{- $_ := set $optional "EKIDEN_ANONYMOUS" (not (include "ekiden.hasKey" $)) }}
{{- else }}
  {{- $ports := include "ekiden.ports" . | fromJson }}
  {{- /* A worker advertises the address that it listens on. */}}
  {{- $env = merge $env (dict "EKIDEN_HOST" $podIP "EKIDEN_PORT" (first $ports.grpc) "EKIDEN_METRICS_PORT" $ports.metrics) }}
  {{- $env = merge $env (dict "EKIDEN_DEVICE" $.Values.device "EKIDEN_DTYPE" $.Values.dtype) }}
  {{- $optional = dict "EKIDEN_KV_CACHE_DTYPE" $.Values.kvCacheDtype "EKIDEN_MEMORY" $own.memory "EKIDEN_HOST_CACHE" $own.hostCache "EKIDEN_MAX_MODEL_LEN" (int $.Values.maxModelLen) "EKIDEN_MAX_IMAGE_TOKENS" (int $.Values.maxImageTokens) }}
  {{- $_ := set $optional "EKIDEN_NIXL_BACKEND" $.Values.nixlBackend }}
  {{- if ne (last .) "encoder" }}
    {{- if eq (last .) "colocated" }}
      {{- range list "prefill" "decode" }}{{ $_ := set $env (print "EKIDEN_" (upper .) "_TP") (include "ekiden.tp" (list $ .)) }}{{ end }}
    {{- else }}
      {{- $_ := set $env "EKIDEN_TP" (include "ekiden.tp" .) }}
    {{- end }}
    {{- $_ := set $env "EKIDEN_TP_SLICES" (include "ekiden.tpSlices" $) }}
    {{- $_ := set $optional "EKIDEN_ENABLE_EXPERT_PARALLEL" $.Values.expertParallel }}
    {{- $optional = merge $optional (dict "EKIDEN_DRAFT" $.Values.draft "EKIDEN_DRAFT_TOKENS" (int $.Values.draftTokens)) }}
  {{- end }}
  {{- if eq (last .) "colocated" }}
    {{- range list "prefill" "decode" "encoder" }}{{ $_ := set $env (print "EKIDEN_" (upper .)) (get $.Values .).replicas }}{{ end }}
  {{- end }}
{{- end }}
{{- $_ := set $optional "EKIDEN_REVISION" $.Values.revision }}
{{- $_ := set $optional "EKIDEN_CHAT_TEMPLATE" $.Values.chatTemplate }}
{{- $tls := include "ekiden.tlsMounts" . | fromJson }}
{{- if $tls.gateway }}{{ $env = merge $env (dict "EKIDEN_TLS_CERT" "/tls/gateway/tls.crt" "EKIDEN_TLS_KEY" "/tls/gateway/tls.key") }}{{ end }}
{{- if $tls.workers }}{{ $_ := set $env "EKIDEN_CLUSTER_TLS" "/tls/workers" }}{{ end }}
{{- range $name, $value := $optional }}
  {{- if $value }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
{{- range $given := list $.Values.env $own.env }}
  {{- range $name, $value := $given }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
{{- include "ekiden.env" $env }}
{{- end }}

{{/* With its GPUs and RDMA devices. */}}
{{- define "ekiden.resources" -}}
{{- $ := first . }}
{{- $own := get $.Values (last .) }}
{{- $limits := dict }}
{{- if ne (last .) "router" }}
  {{- $limits = deepCopy $.Values.rdma.resources }}
  {{- $gpus := dig "gpus" (include "ekiden.gpus" .) $own | int }}
  {{- if and (eq $.Values.device "cuda") $gpus }}{{ $_ := set $limits "nvidia.com/gpu" $gpus }}{{ end }}
{{- end }}
{{- $resources := deepCopy ($own.resources | default dict) }}
{{- if and (eq (last .) "router") (not (dig "limits" "memory" "" $resources)) }}
  {{- $memory := not $.Values.encoder.replicas | ternary "1Gi" "3Gi" }}
  {{- $resources = merge $resources (dict "requests" (dict "memory" $memory)) }}
{{- end }}
{{- with $limits }}{{ $resources = merge $resources (dict "limits" .) }}{{ end }}
{{- toYaml $resources }}
{{- end }}
