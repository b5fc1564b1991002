{{/* Takes (list $ kind), where kind is gateway or workers. Gives the name of its TLS Secret, if it uses TLS. */}}
{{- define "ekiden.tlsSecret" -}}
{{- $ := first . }}
{{- $own := dig (last .) dict ($.Values.tls | default dict) }}
{{- if $own.enabled }}{{ $own.secret | default (printf "%s-%s-tls" (include "ekiden.name" $) (last .)) }}{{ end }}
{{- end }}

{{/* Takes (list $ role), and gives as JSON the Secrets that it mounts under /tls, by folder. */}}
{{- define "ekiden.tlsMounts" -}}
{{- $mounts := dict }}
{{- range $kind := eq (last .) "router" | ternary (list "gateway" "workers") (list "workers") }}
  {{- with include "ekiden.tlsSecret" (list (first $) $kind) }}{{ $_ := set $mounts $kind . }}{{ end }}
{{- end }}
{{- with (first .).Values.redis.caSecret }}{{ $_ := set $mounts "redis" . }}{{ end }}
{{- toJson $mounts }}
{{- end }}

{{/* Takes (list $ kind), and gives as JSON the names in a certificate that the chart makes. */}}
{{- define "ekiden.certificateNames" -}}
{{- $ := first . }}
{{- $names := list "localhost" }}
{{- range $suffix := list "-router" "-routers" }}
  {{- $service := print (include "ekiden.name" $) $suffix }}
  {{- $names = concat $names (list $service (print $service "." $.Release.Namespace) (print $service "." $.Release.Namespace ".svc")) }}
{{- end }}
{{- eq (last .) "workers" | ternary (list "ekiden-worker") $names | toJson }}
{{- end }}

{{- define "ekiden.scheme" -}}
{{ include "ekiden.tlsSecret" (list . "gateway") | empty | ternary "http" "https" }}
{{- end }}
