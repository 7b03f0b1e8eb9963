{{/* What to do after `helm install`. */}}
{{- define "ccm.notes" -}}
{{- $kubectl := printf "kubectl --namespace %s" .Release.Namespace -}}
{{- $name := include "ccm.name" . -}}
1. Wait for the controller. If it does not start, `describe` shows its last words.

     {{ $kubectl }} rollout status deployment/{{ $name }}
     {{ $kubectl }} describe pods --selector app.kubernetes.io/name={{ $name }}

2. Check its config, credentials and permissions. With `plan` for `check`, see what it has left to do.

     {{ $kubectl }} exec deployment/{{ $name }} -- {{ .Chart.Name }} check
       {{- range concat (include "ccm.workArgs" . | fromJson).args .Values.extraArgs }} \
       {{ if regexMatch "^[-\\w=/.,:]+$" . }}{{ . }}{{ else }}'{{ replace "'" "'\\''" . }}'{{ end }}
       {{- end }}
{{- if .Values.loadBalancers.enabled }}

3. Give a Service the type LoadBalancer. While it is pending, its condition says why.

     kubectl wait --for=condition=LoadBalancerReady service/NAME
{{- end }}
{{- if .Values.nodes.enabled }}

A Node is initialised only if its kubelet runs with --cloud-provider=external.
{{- end }}
{{- if not .Values.apiServer.host }}
If no service proxy runs yet, the API server's in-cluster address times out: set apiServer.host.
{{- end }}
{{- if eq (include "ccm.replicas" .) "1" }}
One replica runs. Once there is a second Node, upgrade with replicaCount=2 for a standby.
{{- end }}
{{- end }}
