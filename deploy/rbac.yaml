# All that rehearse needs, in one namespace: kubectl apply --namespace NAME --filename deploy/rbac.yaml
# Whoever can make a Job can read that namespace's secrets through it, so give rehearsals a namespace of their own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rehearse
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rehearse
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, list, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [pods/attach]
    verbs: [get, create] # a WebSocket opens with GET; newer servers ask for `create` as well
  - apiGroups: [""]
    resources: [events] # the only place that says why a Job's pod was refused
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rehearse
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: rehearse
subjects:
  - kind: ServiceAccount
    name: rehearse
