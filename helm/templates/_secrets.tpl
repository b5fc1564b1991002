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

{{/* Whether a Job generates secrets in the cluster. Without a cluster to ask, as under `helm template`, Helm cannot keep its own. */}}
{{- define "ekiden.generatesByJob" -}}
{{- if not (hasKey .Values "generates-by-job") }}
  {{- $by := .Values.generateSecrets | default "auto" }}
  {{- /* A cluster answers with a list, even an empty one. Helm may list Secrets, as it keeps its releases in them. */}}
  {{- $_ := set .Values "generates-by-job" (or (eq $by "job") (and (eq $by "auto") (not (lookup "v1" "Secret" .Release.Namespace "")))) }}
{{- end }}
{{- if get .Values "generates-by-job" }}true{{ end }}
{{- end }}

{{/* The keys that pods take from the Secret that the Job fills, as JSON. */}}
{{- define "ekiden.jobKeys" -}}
{{- $keys := list }}
{{- if include "ekiden.generatesByJob" . }}
  {{- if not (or .Values.clusterSecret .Values.existingSecrets.clusterSecret) }}{{ $keys = list "clusterSecret" }}{{ end }}
  {{- if and (include "ekiden.bundlesRedis" .) (not .Values.redis.password) }}{{ $keys = concat $keys (list "redisPassword" "redisUrl") }}{{ end }}
{{- end }}
{{- toJson $keys }}
{{- end }}

{{/* Takes (list $ key). Unless a Job generates secrets, it gives what the installed Secret has under that key, or else random text. */}}
{{- define "ekiden.generated" -}}
{{- $ := first . }}
{{- /* Kept in the values, so that every template sees the same text. */}}
{{- $slot := print "generated-" (last .) }}
{{- if not (or (hasKey $.Values $slot) (include "ekiden.generatesByJob" $)) }}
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
  {{- with $password }}
    {{- $_ := set $texts "redisPassword" . }}
    {{- $_ := set $texts "redisUrl" (printf "redis://:%s@%s-redis:6379" (urlquery . | replace "+" "%20") (include "ekiden.name" $)) }}
  {{- end }}
{{- end }}
{{- $data := dict }}
{{- range $key, $text := $texts }}
  {{- if $text }}{{ $_ := set $data $key (b64enc $text) }}{{ end }}
{{- end }}
{{- if $data }}
  {{- with .Values.checksumSalt | default (include "ekiden.generated" (list . "checksumSalt")) }}{{ $_ := set $data "checksumSalt" (b64enc .) }}{{ end }}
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
{{- else if has $key (include "ekiden.jobKeys" $ | fromJsonArray) }}
  {{- $source = dict "name" (print (include "ekiden.name" $) "-generated") "key" $key }}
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
Its salt is only in the Secret, so whoever may read pods cannot test guesses against it. Without a salt it is empty.
*/}}
{{- define "ekiden.secretChecksum" -}}
{{- $own := include "ekiden.secrets" (first .) | fromJson }}
{{- $read := list $own.checksumSalt }}
{{- range last . }}{{ $read = append $read (get $own .) }}{{ end }}
{{- if and $own.checksumSalt (last .) }}{{ toJson $read | sha256sum }}{{ end }}
{{- end }}
