{{/* The flags that say what the controller works on, as JSON under `args`. `check` and `plan` need the same ones. */}}
{{- define "ccm.workArgs" -}}
{{- $provider := include "ccm.provider" . | fromYaml -}}
{{- $balancers := .Values.loadBalancers -}}
{{- $args := list (print "--leader-elect-resource-name=" ($provider.leaseName | default .Values.leaseName)) -}}
{{- if or (hasKey (include "ccm.files" . | fromJson) "cloud-config") $provider.hostFile -}}
{{- $args = prepend $args "--cloud-config=/etc/ccm/cloud-config" -}}
{{- end -}}
{{- with $provider.clusterName | default .Values.clusterName }}{{ $args = append $args (print "--cluster-name=" .) }}{{ end -}}
{{- $routes := (.Values.routes).clusterCidr -}}
{{- with $routes }}{{ $args = append $args (print "--cluster-cidr=" .) }}{{ end -}}
{{- if not .Values.nodes.enabled }}{{ $args = append $args (print "--controllers=service-lb-controller" (empty $routes | ternary "" ",node-route-controller")) }}{{ end -}}
{{- if not $balancers.enabled }}{{ $args = append $args "--controllers=*,-service-lb-controller" }}{{ end -}}
{{- with $balancers.class }}{{ $args = append $args (print "--load-balancer-class=" .) }}{{ end -}}
{{- if $balancers.ignoreClassless }}{{ $args = append $args "--ignore-classless-services" }}{{ end -}}
{{- if not $balancers.drainCordonedNodes }}{{ $args = append $args "--drain-cordoned-nodes=false" }}{{ end -}}
{{- if not $balancers.followEndpoints }}{{ $args = append $args "--follow-endpoints=false" }}{{ end -}}
{{- if not (dig "readinessGate" true $balancers) }}{{ $args = append $args "--readiness-gate=false" }}{{ end -}}
{{- /* The flag takes a line of CSV, so a value with a comma needs quotes. */ -}}
{{- range $key, $value := $balancers.defaultAnnotations }}{{ $args = append $args (print "--default-annotations=\"" $key "=" (replace "\"" "\"\"" $value) "\"") }}{{ end -}}
{{- with $balancers.maxMembers }}{{ $args = append $args (print "--max-members=" (int .)) }}{{ end -}}
{{- if .Values.nodes.refreshLabels }}{{ $args = append $args "--refresh-node-labels" }}{{ end -}}
{{- if .Values.nodes.taintOutOfService }}{{ $args = append $args "--taint-out-of-service" }}{{ end -}}
{{- if (include "ccm.kubeVipSetup" . | fromJson).elects }}{{ $args = append $args "--kube-vip-election=service" }}
{{- else if $provider.kubeVipNeedsNoLeader }}{{ $args = append $args "--kube-vip-election=none" }}{{ end -}}
{{- dict "args" (concat $args ($provider.args | default list)) | toJson -}}
{{- end }}

{{- define "ccm.podSecurityContext" -}}
{{- $context := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532 "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- /* A host's file may be for root alone, and fsGroup does not apply to it. The container still has no capability. */ -}}
{{- if and (include "ccm.hostFile" .) (not (hasKey .Values.podSecurityContext "runAsUser")) -}}
{{- $_ := set (set $context "runAsUser" 0) "runAsNonRoot" false -}}
{{- end -}}
{{- range $key, $value := .Values.podSecurityContext }}{{ $_ := set $context $key $value }}{{ end -}}
{{- toJson $context -}}
{{- end }}

{{/* Environment entries that lead a pod straight to the API server. */}}
{{- define "ccm.apiServerEnv" -}}
{{- with .Values.apiServer.host -}}
- { name: KUBERNETES_SERVICE_HOST, value: {{ toJson . }} }
- { name: KUBERNETES_SERVICE_PORT, value: "{{ int $.Values.apiServer.port }}" }
{{- end -}}
{{- end }}

{{/* The pod has to start on a cluster with no pod network, no cluster DNS, no node address and every Node tainted. */}}
{{- define "ccm.deployment" -}}
{{- $provider := include "ccm.provider" . | fromYaml -}}
{{- $files := include "ccm.files" . | fromJson -}}
{{- $hostFile := include "ccm.hostFile" . -}}
{{- $securePort := $provider.securePort | default .Values.securePort | int -}}
{{- $plainPort := int .Values.metrics.plainPort -}}
apiVersion: apps/v1
kind: Deployment
{{ include "ccm.metadata" (dict "root" .) }}
spec:
  replicas: {{ include "ccm.replicas" . }}
  strategy:
    {{- include "ccm.strategy" . | nindent 4 }}
  selector:
    matchLabels:
      {{- include "ccm.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "ccm.labels" . | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "ccm.name" . | toJson }}
      priorityClassName: {{ toJson .Values.priorityClassName }}
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ .Values.affinity | default (include "ccm.affinity" . | fromYaml) | toJson }}
      tolerations: {{ .Values.tolerations | default (include "ccm.tolerations" . | fromYamlArray) | toJson }}
      securityContext: {{ include "ccm.podSecurityContext" . }}
      containers:
        - name: cloud-controller-manager
          image: {{ include "ccm.image" . | toJson }}
          imagePullPolicy: {{ toJson .Values.image.pullPolicy }}
          args:
            {{- range (include "ccm.workArgs" . | fromJson).args }}
            - {{ include "ccm.literal" . }}
            {{- end }}
            - {{ print "--drift-check-period=" .Values.loadBalancers.driftCheckPeriod | toJson }}
            - --leader-elect=true
            - --secure-port={{ $securePort }}
            - --metrics-address={{ with $plainPort }}:{{ . }}{{ end }}
            # Callers show a token, so the cluster's client CA need not be read.
            - --authentication-skip-lookup=true
            - {{ print "--logging-format=" .Values.logging.format | toJson }}
            - --v={{ int .Values.logging.verbosity }}
            {{- range .Values.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          {{- if or .Values.apiServer.host $provider.env .Values.extraEnv }}
          env:
            {{- with include "ccm.apiServerEnv" . }}{{ nindent 12 . }}{{ end }}
            {{- range $name, $value := $provider.env }}
            - { name: {{ toJson $name }}, value: {{ include "ccm.literal" $value }} }
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
          ports:
            - { name: https, containerPort: {{ $securePort }} }
            {{- with $plainPort }}
            - { name: metrics, containerPort: {{ . }} }
            {{- end }}
          # The pod's own address is empty until its Node is initialised.
          startupProbe:
            httpGet: { scheme: HTTPS, host: 127.0.0.1, port: https, path: /healthz }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: { scheme: HTTPS, host: 127.0.0.1, port: https, path: /healthz }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { scheme: HTTPS, host: 127.0.0.1, port: https, path: /readyz }
            periodSeconds: 5
            timeoutSeconds: 5
          # `kubectl logs` needs the node's address too, so the reason for an exit also goes into the pod's status.
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          {{- if or $hostFile $files .Values.extraVolumeMounts }}
          volumeMounts:
            {{- if or $hostFile $files }}
            - { name: config, mountPath: /etc/ccm{{ if $hostFile }}/cloud-config{{ end }}, readOnly: true }
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
      {{- if or $hostFile $files .Values.extraVolumes }}
      volumes:
        {{- if $hostFile }}
        - name: config
          hostPath: { type: File, path: {{ toJson $hostFile }} }
        {{- else if $files }}
        - {{ include "ccm.configVolume" . | indent 10 | trim }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
{{- end }}
