# Denies all traffic to rehearsals' pods: kubectl apply --namespace NAME --filename deploy/network-policy.yaml
# A pod's own policy is made after the pod, and a cluster isolates a pod from its start only by one that it already has.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rehearse
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: rehearse}
  policyTypes: [Ingress, Egress]
