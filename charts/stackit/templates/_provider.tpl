{{- define "ccm.provider" -}}
{{- include "stackit.validate" . -}}
{{- $key := .Values.serviceAccountKey -}}
{{- $hasKey := or $key.content $key.secretName -}}
{{- $remote := .Values.remoteWrite -}}
missing: set stackit.projectId, stackit.region and stackit.networkId
{{- with .Values.stackit }}
cloudConfig: {{ include "stackit.cloudConfig" . | toJson }}
{{- end }}
files:
  {{- if $hasKey }}
  sa_key.json: {{ toJson $key }}
  {{- end }}
  {{- if $remote.endpoint }}
  remote-write-user: {{ dict "content" $remote.user "secretName" $remote.secretName "secretKey" "username" | toJson }}
  remote-write-password: {{ dict "content" $remote.password "secretName" $remote.secretName "secretKey" "password" | toJson }}
  {{- end }}
env:
  {{- if $hasKey }}
  STACKIT_SERVICE_ACCOUNT_KEY_PATH: /etc/ccm/sa_key.json
  {{- end }}
  {{- with $remote.endpoint }}
  STACKIT_REMOTEWRITE_ENDPOINT: {{ toJson . }}
  STACKIT_REMOTEWRITE_USER_PATH: /etc/ccm/remote-write-user
  STACKIT_REMOTEWRITE_PASSWORD_PATH: /etc/ccm/remote-write-password
  {{- end }}
{{- end }}

{{- define "stackit.cloudConfig" -}}
{{- $config := dict "global" (pick . "projectId" "region" "organizationId" "areaId" "vpcId") "loadBalancer" (pick . "networkId" "extraLabels" "healthCheck") -}}
{{- with pick . "defaultNetwork" }}{{ $_ := set $config "instance" . }}{{ end -}}
{{- with pick . "routingTableId" }}{{ $_ := set $config "route" . }}{{ end -}}
{{- toYaml $config -}}
{{- end }}

{{- define "stackit.validate" -}}
{{- $key := .Values.serviceAccountKey -}}
{{- $remote := .Values.remoteWrite -}}
{{- $otherFlow := false -}}
{{- range .Values.extraEnv }}{{ $otherFlow = or $otherFlow (regexMatch "^STACKIT_(SERVICE_ACCOUNT|CREDENTIALS)_" .name) }}{{ end -}}
{{- if and $key.content $key.secretName -}}
{{- fail "the key is given twice: keep one of serviceAccountKey.content and serviceAccountKey.secretName" -}}
{{- else if not (or $key.content $key.secretName $otherFlow) -}}
{{- fail "there are no credentials: pass --set-file serviceAccountKey.content=KEY.json, or name an existing Secret in serviceAccountKey.secretName" -}}
{{- end -}}
{{- $given := list $remote.endpoint $remote.user $remote.password $remote.secretName | compact | len -}}
{{- $inline := and $remote.endpoint $remote.user $remote.password (eq $given 3) -}}
{{- $existing := and $remote.endpoint $remote.secretName (eq $given 2) -}}
{{- if not (or (eq $given 0) $inline $existing) -}}
{{- fail "remoteWrite needs an endpoint, and either user and password or secretName" -}}
{{- end -}}
{{- end }}
