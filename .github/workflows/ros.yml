name: ROS

on:
  push:
    branches: [main]
    paths: [cpp/**, ros/**, .github/workflows/ros.yml]
  pull_request:
    paths: [cpp/**, ros/**, .github/workflows/ros.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  controller:
    strategy:
      fail-fast: false
      matrix:
        distribution: [jazzy, kilted]
    runs-on: ubuntu-24.04
    container: ros:${{ matrix.distribution }}-ros-base
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - name: Install the released packages that it depends on
        env:
          DEBIAN_FRONTEND: noninteractive
        # The image may be older than those packages, and ROS does not keep its ABI between them.
        run: |
          apt-get update
          apt-get upgrade --yes
          rosdep update --rosdistro "$ROS_DISTRO"
          rosdep install --from-paths ros --skip-keys td3 --rosdistro "$ROS_DISTRO" --default-yes
      - name: Build
        run: |
          source "/opt/ros/$ROS_DISTRO/setup.bash"
          colcon build --paths cpp ros/td3_controller --event-handlers console_direct+
      - name: Load the library
        run: |
          source install/setup.bash
          python3 -c 'import ctypes; ctypes.CDLL("libtd3_controller.so")'
