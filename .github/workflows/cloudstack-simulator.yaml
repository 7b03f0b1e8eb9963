name: CloudStack simulator

on:
  workflow_dispatch:
    inputs:
      tag:
        description: A tag of apache/cloudstack-simulator
        default: latest

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: 1.95.0
  SERVER: http://127.0.0.1:8080/client/api

jobs:
  simulator:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Start Apache's server
        run: docker run --detach --publish 127.0.0.1:8080:8080 "apache/cloudstack-simulator:$TAG"
        env:
          TAG: ${{ inputs.tag }}
      - name: Give its admin keys
        working-directory: ${{ runner.temp }}
        run: |
          call() {
            curl --silent --show-error --fail --retry 120 --retry-delay 10 --retry-all-errors \
              --cookie jar --cookie-jar jar --data "response=json&sessionkey=${session:-}&command=$1" "$SERVER"
          }
          session=$(call 'login&username=admin&password=password' | jq --raw-output '.[].sessionkey')
          user=$(call 'listUsers&username=admin' | jq --raw-output '.[].user[0].id')
          call "registerUserKeys&id=$user" |
            jq --raw-output '.[].userkeys | "CCM_SERVER_KEY=\(.apikey)\nCCM_SERVER_SECRET=\(.secretkey)"' >>"$GITHUB_ENV"
      - run: cargo xtask live cloudstack --server "$SERVER"
      - run: cargo xtask live cloudstack --server "$SERVER" --differential 0..10
