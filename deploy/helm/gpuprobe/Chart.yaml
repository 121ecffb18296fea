apiVersion: v2
name: gpuprobe
description: A Prometheus exporter for NVIDIA, AMD and Intel GPUs that tells you whether a job fits before you launch it
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
keywords: [gpu, nvidia, amd, intel, prometheus, exporter]
