# For `promtool test rules`. Each alert is silent at the first time, and fires at the second.
rule_files: [rules.json]
tests:
  - name: A standby alone is no leader, but a quick failover is no outage
    interval: 1m
    input_series:
      - series: leader_election_master_status{job="ccm-darvaza-metrics",namespace="kube-system",pod="a"}
        values: 1x5 _x1 1x10 _x30
      - series: leader_election_master_status{job="ccm-darvaza-metrics",namespace="kube-system",pod="b"}
        values: 0x50
    promql_expr_test:
      - expr: count(ALERTS{alertname="CloudControllerHasNoLeader",alertstate="firing"})
        eval_time: 20m
      - expr: count(ALERTS{alertname="CloudControllerHasNoLeader",alertstate="firing"})
        eval_time: 35m
        exp_samples: [{ value: 1 }]
  - name: A Service that is pending for some minutes is normal
    interval: 1m
    input_series:
      - series: ccm_service_not_ready_seconds{job="ccm-darvaza-metrics",namespace="kube-system",name="shop/web",reason="Provisioning"}
        values: 0+60x30
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing",alertname!="CloudControllerHasNoLeader"})
        eval_time: 14m
      - expr: count(ALERTS{alertname="CloudControllerServicesPending",alertstate="firing",name="shop/web"})
        eval_time: 20m
        exp_samples: [{ value: 1 }]
  - name: A failure may pass in a few minutes
    interval: 1m
    input_series:
      - series: ccm_service_not_ready_seconds{job="ccm-darvaza-metrics",namespace="kube-system",name="shop/web",reason="CloudError"}
        values: 0+60x30
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing",alertname!="CloudControllerHasNoLeader"})
        eval_time: 4m
      - expr: count(ALERTS{alertname="CloudControllerServiceNotReady",alertstate="firing",name="shop/web"})
        eval_time: 7m
        exp_samples: [{ value: 1 }]
  - name: A pod may take some minutes to start
    interval: 1m
    input_series:
      - series: ccm_service_without_ready_pod{job="ccm-darvaza-metrics",namespace="kube-system",name="shop/web"}
        values: 1x30
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing",alertname!="CloudControllerHasNoLeader"})
        eval_time: 4m
      - expr: count(ALERTS{alertname="CloudControllerServiceHasNoPod",alertstate="firing",name="shop/web"})
        eval_time: 7m
        exp_samples: [{ value: 1 }]
  - name: Work by hand may take an hour
    interval: 1m
    input_series:
      - series: ccm_service_not_ready_seconds{job="ccm-darvaza-metrics",namespace="kube-system",name="shop/web",reason="Paused"}
        values: 0+60x70
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing",alertname!="CloudControllerHasNoLeader"})
        eval_time: 59m
      - expr: count(ALERTS{alertname="CloudControllerServicePaused",alertstate="firing",name="shop/web"})
        eval_time: 62m
        exp_samples: [{ value: 1 }]
  - name: A Node may take some minutes to start
    interval: 1m
    input_series:
      - series: ccm_node_uninitialized_seconds{job="ccm-darvaza-metrics",namespace="kube-system",name="w1"}
        values: 0+60x30
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing",alertname!="CloudControllerHasNoLeader"})
        eval_time: 9m
      - expr: count(ALERTS{alertname="CloudControllerNodeUninitialized",alertstate="firing",name="w1"})
        eval_time: 12m
        exp_samples: [{ value: 1 }]
  - name: Credentials get a week of notice
    interval: 1m
    input_series:
      - series: ccm_credentials_remaining_seconds{job="ccm-darvaza-metrics",namespace="kube-system"}
        values: 605400-60x30
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing",alertname!="CloudControllerHasNoLeader"})
        eval_time: 9m
      - expr: count(ALERTS{alertname="CloudControllerCredentialsExpire",alertstate="firing"})
        eval_time: 12m
        exp_samples: [{ value: 1 }]
  - name: Only orphans that are certainly ours count
    interval: 1m
    input_series:
      - series: ccm_orphans{job="ccm-darvaza-metrics",namespace="kube-system",kind="unmarked"}
        values: 3x150
      - series: ccm_orphans{job="ccm-darvaza-metrics",namespace="kube-system",kind="marked"}
        values: 0x70 1x80
    promql_expr_test:
      - expr: count(ALERTS{alertname="CloudControllerOrphans",alertstate="firing"})
        eval_time: 70m
      - expr: count(ALERTS{alertname="CloudControllerOrphans",alertstate="firing"})
        eval_time: 140m
        exp_samples: [{ value: 1 }]
  - name: An expected 404 is no failure
    interval: 1m
    input_series:
      - series: ccm_cloud_requests_total{job="ccm-darvaza-metrics",namespace="kube-system",code="200"}
        values: 0+10x90
      - series: ccm_cloud_requests_total{job="ccm-darvaza-metrics",namespace="kube-system",code="404"}
        values: 0+10x90
      - series: ccm_cloud_requests_total{job="ccm-darvaza-metrics",namespace="kube-system",code="error"}
        values: 0x40 0+20x50
    promql_expr_test:
      - expr: count(ALERTS{alertname="CloudControllerCloudCallsFail",alertstate="firing"})
        eval_time: 40m
      - expr: count(ALERTS{alertname="CloudControllerCloudCallsFail",alertstate="firing"})
        eval_time: 80m
        exp_samples: [{ value: 1 }]
  - name: Waiting is not failing
    interval: 1m
    input_series:
      - series: ccm_reconcile_total{job="ccm-darvaza-metrics",namespace="kube-system",controller="service",result="waiting"}
        values: 0+5x100
      - series: ccm_reconcile_total{job="ccm-darvaza-metrics",namespace="kube-system",controller="service",result="denied"}
        values: 0x50 0+1x50
    promql_expr_test:
      - expr: count(ALERTS{alertname="CloudControllerReconcilesFail",alertstate="firing"})
        eval_time: 50m
      - expr: count(ALERTS{alertname="CloudControllerReconcilesFail",alertstate="firing"})
        eval_time: 95m
        exp_samples: [{ value: 1 }]
  - name: A refused cloud-config alerts for as long as it stays
    interval: 1m
    input_series:
      - series: ccm_config_last_reload_successful{job="ccm-darvaza-metrics",namespace="kube-system"}
        values: 1x20 0x180 1x10
    promql_expr_test:
      - expr: count(ALERTS{alertname="CloudControllerConfigRefused",alertstate="firing"})
        eval_time: 20m
      - expr: count(ALERTS{alertname="CloudControllerConfigRefused",alertstate="firing"})
        eval_time: 195m
        exp_samples: [{ value: 1 }]
      - expr: count(ALERTS{alertname="CloudControllerConfigRefused",alertstate="firing"})
        eval_time: 210m
  - name: A deletion that succeeds is normal
    interval: 1m
    input_series:
      - series: ccm_node_deletions_total{job="ccm-darvaza-metrics",namespace="kube-system",result="deleted"}
        values: 0+1x30
      - series: ccm_node_deletions_total{job="ccm-darvaza-metrics",namespace="kube-system",result="held"}
        values: 0x20 1x10
    promql_expr_test:
      - expr: count(ALERTS{alertname="CloudControllerKeepsNodes",alertstate="firing"})
        eval_time: 20m
      - expr: count(ALERTS{alertname="CloudControllerKeepsNodes",alertstate="firing"})
        eval_time: 25m
        exp_samples: [{ value: 1 }]
  - name: Nine tenths are not yet too many
    interval: 1m
    input_series:
      - series: ccm_pool_addresses{job="ccm-darvaza-metrics",namespace="kube-system",pool="lan",family="IPv4"}
        values: 100x60
      - series: ccm_pool_addresses_used{job="ccm-darvaza-metrics",namespace="kube-system",pool="lan",family="IPv4"}
        values: 90x30 91x30
    promql_expr_test:
      - expr: count(ALERTS{alertname="CloudControllerPoolNearlyFull",alertstate="firing"})
        eval_time: 30m
      - expr: count(ALERTS{alertname="CloudControllerPoolNearlyFull",alertstate="firing"})
        eval_time: 50m
        exp_samples: [{ value: 1 }]
