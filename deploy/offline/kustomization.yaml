# For a cluster that cannot reach the hub. The claim `model-files` holds a folder with the tokenizer's and the
# template's files, which docs/models.md lists. The model servers' own volume will do; no weights are read.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

configMapGenerator:
  - name: tokenweir
    behavior: replace
    files: [config.yaml]
    options: {disableNameSuffixHash: true}

patches:
  - path: model-files.yaml
