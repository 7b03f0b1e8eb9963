{{/* The files of /etc/ccm as JSON, by name: each has a `content`, or a `secretName` and `secretKey`. */}}
{{- define "ccm.files" -}}
{{- $provider := include "ccm.provider" . | fromYaml -}}
{{- $given := .Values.cloudConfig -}}
{{- $sources := compact (list $given.content $given.secretName $provider.cloudConfig) -}}
{{- $files := $provider.files | default dict -}}
{{- if gt (len $sources) 1 -}}
{{- fail "the cloud-config is given more than once: keep one of cloudConfig.content, cloudConfig.secretName and the provider's own values" -}}
{{- else if $given.secretName -}}
{{- $_ := set $files "cloud-config" (pick $given "secretName" "secretKey") -}}
{{- else if $sources -}}
{{- $_ := set $files "cloud-config" (dict "content" (first $sources)) -}}
{{- else if and $provider.missing (not $provider.hostFile) -}}
{{- fail (printf "there is no cloud-config: %s, or name an existing Secret in cloudConfig.secretName" $provider.missing) -}}
{{- end -}}
{{- toJson $files -}}
{{- end }}

{{/* The host's file that is the cloud-config, when no Secret is. */}}
{{- define "ccm.hostFile" -}}
{{- if not (hasKey (include "ccm.files" . | fromJson) "cloud-config") -}}
{{- (include "ccm.provider" . | fromYaml).hostFile | default "" -}}
{{- end -}}
{{- end }}

{{- define "ccm.secret" -}}
{{- $data := dict -}}
{{- range $name, $file := include "ccm.files" . | fromJson -}}
{{- if not $file.secretName -}}
{{- $_ := set $data $name (b64enc $file.content) -}}
{{- end -}}
{{- end -}}
{{- with $data -}}
apiVersion: v1
kind: Secret
{{ include "ccm.metadata" (dict "root" $ "suffix" "-config") }}
data: {{ toJson . }}
{{- end -}}
{{- end }}

{{/* The volume behind /etc/ccm. It is mounted whole, since the kubelet never updates a subPath. */}}
{{- define "ccm.configVolume" -}}
name: config
projected:
  defaultMode: 288 # 0440
  sources:
    {{- range $name, $file := include "ccm.files" . | fromJson }}
    - secret:
        name: {{ $file.secretName | default (print (include "ccm.name" $) "-config") | toJson }}
        items:
          - key: {{ ternary $name $file.secretKey (empty $file.secretName) | toJson }}
            path: {{ toJson $name }}
    {{- end }}
{{- end }}

{{/* A [Global] section in gcfg's INI dialect, from a map of keys to values. Unset ones are left out. */}}
{{- define "ccm.ini" -}}
[Global]
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{ $key }} = "{{ toString $value | replace "\\" "\\\\" | replace "\"" "\\\"" | replace "\n" "\\n" | replace "\t" "\\t" }}"
{{- end }}
{{- end }}
{{ end }}
