{{- define "ccm.provider" -}}
{{- $fromEnvironment := false -}}
{{- range .Values.extraEnv }}{{ $fromEnvironment = or $fromEnvironment (eq .name "CATTLE_URL") }}{{ end -}}
{{- if not $fromEnvironment }}
missing: set cattle.url, cattle.accessKey and cattle.secretKey
{{- end }}
{{- with .Values.cattle }}
{{- if ne (empty .accessKey) (empty .secretKey) }}
{{- fail "cattle.accessKey and cattle.secretKey go together: set both, or neither" }}
{{- end }}
cloudConfig: {{ include "ccm.ini" (dict
  "cattle-url" .url "cattle-access-key" .accessKey "cattle-secret-key" .secretKey "metadata-url" .metadataUrl) | toJson }}
{{- end }}
{{- end }}
