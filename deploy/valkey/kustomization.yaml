# One store for all the pods. Without it, a stored response's id is known only to the pod that made it.
# kubectl create secret generic valkey --from-literal=password=$(openssl rand -hex 24)
# kubectl apply -k deploy/valkey
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base
  - valkey.yaml

patches:
  - path: store.yaml
