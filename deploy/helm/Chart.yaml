apiVersion: v2
name: grouphead
description: A Grouphead coordinator with its dashboard, and an agent on each GPU node
type: application
version: 0.1.0
appVersion: "0.1.0"
