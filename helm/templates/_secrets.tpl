{{- define "ekiden.bundlesRedis" -}}
{{ if not (or .Values.redis.url .Values.existingSecrets.redisUrl) }}true{{ end }}
{{- end }}

{{/* The data of the chart's Secret, as JSON. */}}
{{- define "ekiden.secrets" -}}
{{- $texts := dict "hfToken" .Values.hfToken "apiKey" .Values.apiKey "clusterSecret" .Values.clusterSecret "redisUrl" .Values.redis.url }}
{{- if include "ekiden.bundlesRedis" . }}
  {{- $name := include "ekiden.name" . }}
  {{- if not .Values.redis.password }}
    {{- /* Kept in the values, so that every template sees the same one. */}}
    {{- $installed := lookup "v1" "Secret" .Release.Namespace (print $name "-secrets") | dig "data" "redisPassword" "" }}
    {{- $_ := set .Values.redis "password" (b64dec $installed | default (randAlphaNum 32)) }}
  {{- end }}
  {{- $escaped := urlquery .Values.redis.password | replace "+" "%20" }}
  {{- $_ := set $texts "redisPassword" .Values.redis.password }}
  {{- $_ := set $texts "redisUrl" (printf "redis://:%s@%s-redis:6379" $escaped $name) }}
{{- end }}
{{- $data := dict }}
{{- range $key, $text := $texts }}
  {{- if $text }}{{ $_ := set $data $key (b64enc $text) }}{{ end }}
{{- end }}
{{- toJson $data }}
{{- end }}

{{/* Takes (list $ keys), where keys maps variables to secrets. Gives env entries for the secrets that are set. */}}
{{- define "ekiden.secretEnv" -}}
{{- $ := first . }}
{{- $own := include "ekiden.secrets" $ | fromJson }}
{{- range $variable, $key := last . }}
{{- $source := get $.Values.existingSecrets $key }}
{{- if hasKey $own $key }}
  {{- $source = dict "name" (print (include "ekiden.name" $) "-secrets") "key" $key }}
{{- end }}
{{- with $source }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {name: {{ quote .name }}, key: {{ quote .key }}}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the same. As an annotation, it replaces a pod when a secret that the pod reads has changed. */}}
{{- define "ekiden.secretChecksum" -}}
{{- $own := include "ekiden.secrets" (first .) | fromJson }}
{{- $read := list }}
{{- range last . }}{{ $read = append $read (get $own .) }}{{ end }}
{{- toJson $read | sha256sum }}
{{- end }}
