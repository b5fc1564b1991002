{{- define "ekiden.bundlesRedis" -}}
{{ if not (or .Values.redis.url .Values.existingSecrets.redisUrl) }}true{{ end }}
{{- end }}

{{/* Whether routers ask for a key. */}}
{{- define "ekiden.hasKey" -}}
{{ if or .Values.apiKey .Values.existingSecrets.apiKey }}true{{ end }}
{{- end }}

{{/* Whether only the release's namespace may reach it. */}}
{{- define "ekiden.isPrivate" -}}
{{ if not (or .Values.anonymous (include "ekiden.hasKey" .)) }}true{{ end }}
{{- end }}

{{/* Takes (list $ key). Gives what the installed Secret has under that key, or else random text. */}}
{{- define "ekiden.generated" -}}
{{- $ := first . }}
{{- /* Kept in the values, so that every template sees the same text. */}}
{{- $slot := print "generated-" (last .) }}
{{- if not (hasKey $.Values $slot) }}
  {{- $installed := lookup "v1" "Secret" $.Release.Namespace (print (include "ekiden.name" $) "-secrets") }}
  {{- $_ := set $.Values $slot (dig "data" (last .) "" $installed | b64dec | default (randAlphaNum 32)) }}
{{- end }}
{{- get $.Values $slot }}
{{- end }}

{{/* The data of the chart's Secret, as JSON. */}}
{{- define "ekiden.secrets" -}}
{{- $texts := dict "hfToken" .Values.hfToken "redisUrl" .Values.redis.url }}
{{- $_ := set $texts "apiKey" (.Values.apiKey | toStrings | join "\n" | trim) }}
{{- if not .Values.existingSecrets.clusterSecret }}
  {{- $_ := set $texts "clusterSecret" (.Values.clusterSecret | default (include "ekiden.generated" (list . "clusterSecret"))) }}
{{- end }}
{{- if include "ekiden.bundlesRedis" . }}
  {{- $password := .Values.redis.password | default (include "ekiden.generated" (list . "redisPassword")) }}
  {{- $_ := set $texts "redisPassword" $password }}
  {{- $_ := set $texts "redisUrl" (printf "redis://:%s@%s-redis:6379" (urlquery $password | replace "+" "%20") (include "ekiden.name" .)) }}
{{- end }}
{{- $data := dict }}
{{- range $key, $text := $texts }}
  {{- if $text }}{{ $_ := set $data $key (b64enc $text) }}{{ end }}
{{- end }}
{{- if $data }}
  {{- $_ := set $data "checksumSalt" (.Values.checksumSalt | default (include "ekiden.generated" (list . "checksumSalt")) | b64enc) }}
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

{{/*
Takes the same. As an annotation, it replaces a pod when a secret that the pod reads has changed.
Its salt is only in the Secret, so whoever may read pods cannot test guesses against it.
*/}}
{{- define "ekiden.secretChecksum" -}}
{{- $own := include "ekiden.secrets" (first .) | fromJson }}
{{- $read := list $own.checksumSalt }}
{{- range last . }}{{ $read = append $read (get $own .) }}{{ end }}
{{- toJson $read | sha256sum }}
{{- end }}
