{{/*
kube-vip binds the address that a Service shows it, and does not wait for the controller. Under an election for each Service it
needs a Lease, which only a served Service has, so the policy guards the address of such a Service. One leader needs nothing, so
there the policy rejects the addresses that the controller is sure to refuse.
*/}}
{{- define "ccm.kubeVipPolicy" -}}
{{- $hasApi := .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" -}}
{{- if and $hasApi (include "ccm.hasKubeVip" .) (dig "admissionPolicy" true (index .Values "kube-vip")) -}}
{{- $takesRequests := (include "ccm.provider" . | fromYaml).kubeVipTakesRequests -}}
{{- $elects := (include "ccm.kubeVipSetup" . | fromJson).elects -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "ccm.metadata" (dict "root" . "namespace" "") }}
spec:
  # A fault in the policy must not stop anyone from writing a Service.
  failurePolicy: Ignore
  {{- if not $elects }}
  paramKind: { apiVersion: v1, kind: Node }
  {{- end }}
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [services], operations: [CREATE, UPDATE] }
  matchConditions:
    - name: ours
      expression: {{ printf "object.spec.type == 'LoadBalancer' && object.spec.?loadBalancerClass.orValue('') in %s" (include "ccm.classes" .) | toJson }}
    # We write through the status, but Harvester's Go controller has this account while a takeover rolls out.
    - name: not-the-controller
      expression: {{ print "system:serviceaccount:" .Release.Namespace ":" (include "ccm.name" .) | toJson | print "request.userInfo.username != " | toJson }}
  variables:
    # The addresses that kube-vip reads in the new and in the old Service.
    - name: shown
      expression: >-
        [object, oldObject].map(it,
          it == null || it.spec.type != 'LoadBalancer' || it.metadata.?annotations[?'kube-vip.io/ignore'].orValue('') == 'true' ? [] :
          it.metadata.?annotations[?'kube-vip.io/loadbalancerIPs'].orValue(it.spec.?loadBalancerIP.orValue(''))
            .lowerAscii().split(',').map(address, address.trim()))
    - name: published
      expression: object.?status.?loadBalancer.?ingress.orValue([]).map(it, it.?ip.orValue(''))
    - name: added
      expression: variables.shown[0].filter(it, it != '' && !(it in variables.shown[1]) && !(it in variables.published))
  validations:
    {{- if or $elects (not $takesRequests) }}
    - expression: >-
        variables.added == [] || variables.published == [] ||
        !object.status.?conditions.orValue([]).exists(it, it.type == 'LoadBalancerReady')
      message: >-
        kube-vip would bind the new address before the controller has checked it; keep the annotation kube-vip.io/loadbalancerIPs as it is
        {{- if $takesRequests }}, and ask for the address in spec.loadBalancerIP, or for two in metallb.io/loadBalancerIPs{{ end }}
    {{- end }}
    {{- if not $elects }}
    - expression: params.?status.?addresses.orValue([]).all(it, it.type != 'InternalIP' || !(it.address in variables.added))
      messageExpression: "'kube-vip would bind the address of Node ' + params.metadata.name + '; ask for another'"
    {{- with and $takesRequests (semverCompare ">=1.31-0" .Capabilities.KubeVersion.Version) (include "ccm.poolEntries" .) }}
    # A named address may have outlived its pool. CEL cannot order IPv6 addresses, so a range of them admits any.
    - expression: >-
        object.metadata.?annotations[?'ccm.k8s.rs/address-name'].hasValue() ||
        variables.added.all(it, it in ['0.0.0.0', '::'] || isIP(it) && {{ . }}.exists(entry,
          entry.contains('/') ? cidr(entry).containsIP(it) :
          entry.contains(':') || it.contains(':') ? entry.contains(':') && it.contains(':') :
          [([it] + entry.split('-')).map(text, text.split('.').map(part, int(part))).map(n, ((n[0] * 256 + n[1]) * 256 + n[2]) * 256 + n[3])]
            .all(n, n[1] <= n[0] && n[0] <= n[n.size() - 1])))
      message: kube-vip would bind an address that is in no pool; ask for another, or add it to the chart's cloud-config
    {{- end }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "ccm.metadata" (dict "root" . "namespace" "") }}
spec:
  policyName: {{ include "ccm.name" . | toJson }}
  validationActions: [Deny]
  {{- if not $elects }}
  paramRef: { selector: {}, parameterNotFoundAction: Allow }
  {{- end }}
{{- end -}}
{{- end }}

{{/* The addresses of the pools as a JSON list, or nothing if the chart does not hold a cloud-config with pools. */}}
{{- define "ccm.poolEntries" -}}
{{- $pools := (dig "cloud-config" "content" "" (include "ccm.files" . | fromJson) | fromYaml).pools -}}
{{- $entries := list -}}
{{- range kindIs "slice" $pools | ternary $pools list -}}
{{- if and (kindIs "map" .) (kindIs "slice" .addresses) -}}
{{- range .addresses }}{{ $entries = append $entries (toString . | nospace) }}{{ end -}}
{{- end -}}
{{- end -}}
{{- with $entries }}{{ toJson . }}{{ end -}}
{{- end }}
