"""timm's and transformers' models, read from their JSON and safetensors files."""
