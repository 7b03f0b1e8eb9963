{{- define "ccm.provider" -}}
{{- with .Values.darvaza }}
cloudConfig: {{ toYaml . | toJson }}
{{- end }}
{{- end }}
