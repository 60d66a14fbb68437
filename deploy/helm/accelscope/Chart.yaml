apiVersion: v2
name: accelscope
description: A GPU telemetry agent on every GPU node
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.29.0-0"
