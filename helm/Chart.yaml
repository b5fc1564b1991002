apiVersion: v2
name: ekiden
description: A disaggregated inference cluster that returns the same bits on every path
type: application
version: 0.1.0
appVersion: 0.1.0
