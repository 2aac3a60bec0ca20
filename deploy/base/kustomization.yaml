# kubectl create secret generic tokenweir --from-literal=api-keys=KEY1,KEY2
# kubectl apply -k deploy/base
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - model-servers.yaml

# The ConfigMap's name holds a hash of the file, so a change to it rolls the pods.
configMapGenerator:
  - name: tokenweir
    files: [config.yaml]

# Build the Dockerfile, push the image, and name it here.
images:
  - name: tokenweir
    newName: registry.example.com/tokenweir
    newTag: 0.1.0
