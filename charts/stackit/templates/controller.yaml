{{ include "ccm.manifests" . }}
