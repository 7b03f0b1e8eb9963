# The Go binary has no manifest. This is the least that the node and service controllers need.
apiVersion: v1
kind: ServiceAccount
metadata: {name: darvaza, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: darvaza}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status, services/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  # Only for kept addresses.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: darvaza}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: darvaza}
subjects:
  - {kind: ServiceAccount, name: darvaza, namespace: kube-system}
---
# In a pod, neither binary starts without this, unless it is given --authentication-skip-lookup.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: darvaza, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
  - {kind: ServiceAccount, name: darvaza, namespace: kube-system}
