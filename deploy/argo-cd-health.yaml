# Makes Argo CD judge a Service by its LoadBalancerReady condition, and not by its address alone.
# kubectl --namespace argocd patch configmap argocd-cm --patch-file deploy/argo-cd-health.yaml
data:
  resource.customizations.health.Service: |
    local status = obj.status or {}
    if obj.spec.type ~= "LoadBalancer" then
      return { status = "Healthy" }
    end
    local waits = { Provisioning = "Progressing", Deleting = "Progressing", Paused = "Suspended" }
    for _, it in ipairs(status.conditions or {}) do
      if it.type == "LoadBalancerReady" then
        local health = it.status == "True" and "Healthy" or waits[it.reason] or "Degraded"
        return { status = health, message = it.message }
      end
    end
    -- Another controller's Service has no such condition.
    local ingress = (status.loadBalancer or {}).ingress or {}
    return { status = #ingress > 0 and "Healthy" or "Progressing" }
