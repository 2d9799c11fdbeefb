#!/usr/bin/env bash
# The offline demo, which checks a layer and a round trip through a real server.
exec "$(dirname "$0")/../demo"
