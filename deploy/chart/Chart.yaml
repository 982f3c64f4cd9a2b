apiVersion: v2
name: podherd
description: Pod-lifecycle handling for batch schedulers, behind gRPC
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
