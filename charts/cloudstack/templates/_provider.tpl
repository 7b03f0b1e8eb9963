{{- define "ccm.provider" -}}
missing: set cloudstack.apiUrl, cloudstack.apiKey and cloudstack.secretKey
{{- with .Values.cloudstack }}
cloudConfig: {{ include "ccm.ini" (dict
  "api-url" .apiUrl "api-key" .apiKey "secret-key" .secretKey "ssl-no-verify" .sslNoVerify
  "project-id" .projectId "zone" .zone "region" .region "version" .version "route-vpc-id" .routeVpcId) | toJson }}
{{- end }}
{{- end }}
