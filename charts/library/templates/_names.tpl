{{/* The name of the Deployment and of what goes with it. A cluster has one such controller, so the release is not in it. */}}
{{- define "ccm.name" -}}
{{- .Values.nameOverride | default (include "ccm.provider" . | fromYaml).name | default .Chart.Name -}}
{{- end }}

{{- define "ccm.selector" -}}
app.kubernetes.io/name: {{ include "ccm.name" . | toJson }}
app.kubernetes.io/instance: {{ .Release.Name | toJson }}
{{- end }}

{{- define "ccm.labels" -}}
{{ include "ccm.selector" . }}
app.kubernetes.io/component: cloud-controller-manager
app.kubernetes.io/version: {{ .Chart.AppVersion | toJson }}
app.kubernetes.io/managed-by: {{ .Release.Service | toJson }}
{{- end }}

{{/* An object's metadata. Takes `root`, and optionally a name `suffix`, a `namespace` ("" for none) and more `labels`. */}}
{{- define "ccm.metadata" -}}
metadata:
  name: {{ print (include "ccm.name" .root) (.suffix | default "") | toJson }}
  {{- with dig "namespace" .root.Release.Namespace . }}
  namespace: {{ toJson . }}
  {{- end }}
  labels: {{ merge (include "ccm.labels" .root | fromYaml) (.labels | default dict) | toJson }}
{{- end }}

{{- define "ccm.image" -}}
{{- $image := .Values.image -}}
{{- $registry := (include "ccm.provider" . | fromYaml).registry -}}
{{- include "ccm.inRegistry" (list $registry ($image.repository | default (print "localhost/" .Chart.Name))) -}}
:{{ $image.tag | default .Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Takes a mirror, which may be empty, and a repository. The mirror replaces the repository's own registry. */}}
{{- define "ccm.inRegistry" -}}
{{- with first . -}}
{{ . }}/{{ regexReplaceAll "^(localhost|[^/]*[.:][^/]*)/" (last $) "" }}
{{- else -}}
{{ last . }}
{{- end -}}
{{- end }}

{{/* Text for `args` or `env`, where Kubernetes would otherwise expand $(NAME). */}}
{{- define "ccm.literal" -}}
{{- replace "$" "$$" . | toJson -}}
{{- end }}
