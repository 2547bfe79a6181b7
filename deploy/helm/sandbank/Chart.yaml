apiVersion: v2
name: sandbank
description: Self-hosted sandboxes for AI agents, on many machines
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
