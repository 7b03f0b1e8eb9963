{{/* The dashboard's panels. OURS stands for the labels that select this release's series. */}}
{{- define "ccm.panels" -}}
- title: Leader
  query: leader_election_master_status{OURS}
  by: pod
- title: Services waiting for a load balancer
  query: max by (job) (ccm_services_pending{OURS})
  by: job
- title: Reconciles
  query: sum by (controller, result) (rate(ccm_reconcile_total{OURS}[$__rate_interval]))
  by: controller result
  unit: ops
- title: Reconcile time, 99th percentile
  query: histogram_quantile(0.99, sum by (controller, le) (rate(ccm_reconcile_duration_seconds_bucket{OURS}[$__rate_interval])))
  by: controller
  unit: s
- title: Cloud calls
  query: sum by (operation, code) (rate(ccm_cloud_requests_total{OURS}[$__rate_interval]))
  by: operation code
  unit: reqps
- title: Cloud call time, 99th percentile
  query: histogram_quantile(0.99, sum by (operation, le) (rate(ccm_cloud_request_duration_seconds_bucket{OURS}[$__rate_interval])))
  by: operation
  unit: s
- title: Queue depth
  query: max by (name) (workqueue_depth{OURS})
  by: name
- title: Node deletions in the last hour
  query: sum by (result) (increase(ccm_node_deletions_total{OURS}[1h]))
  by: result
{{- end }}

{{- define "ccm.dashboard" -}}
{{- if .Values.metrics.dashboard.enabled -}}
{{- $panels := list -}}
{{- range $index, $panel := include "ccm.panels" . | fromYamlArray -}}
{{- $panels = append $panels (dict
  "id" (add1 $index)
  "type" "timeseries"
  "title" $panel.title
  "datasource" (dict "type" "prometheus" "uid" "${datasource}")
  "gridPos" (dict "x" (mul 12 (mod $index 2)) "y" (mul 8 (div $index 2)) "w" 12 "h" 8)
  "fieldConfig" (dict "defaults" (dict "unit" ($panel.unit | default "short") "min" 0))
  "targets" (list (dict
    "refId" "A"
    "expr" (replace "OURS" (include "ccm.series" $) $panel.query)
    "legendFormat" (regexReplaceAll "\\w+" $panel.by "{{$0}}")))) -}}
{{- end -}}
{{- $dashboard := dict
  "uid" .Chart.Name
  "title" (printf "Cloud controller manager (%s)" .Chart.Name)
  "schemaVersion" 39
  "time" (dict "from" "now-6h" "to" "now")
  "templating" (dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")))
  "panels" $panels -}}
apiVersion: v1
kind: ConfigMap
{{ include "ccm.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.metrics.dashboard.labels) }}
data:
  {{ .Chart.Name }}.json: {{ toJson $dashboard | toJson }}
{{- end -}}
{{- end }}
