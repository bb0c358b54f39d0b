<!-- A quadruped of 10 kg, 30 cm high, with twelve motors of 22 Nm. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005"/>

  <default>
    <!-- Its parts touch the floor, and pass through each other. -->
    <geom contype="0" conaffinity="1" rgba="0.25 0.27 0.3 1"/>
    <joint axis="0 1 0" armature="0.012" damping="0.1" frictionloss="0.1"/>
    <motor ctrlrange="-22 22"/>
    <default class="roll"><joint axis="1 0 0" range="-0.7 0.7"/></default>
    <default class="pitch"><joint range="-1 2.6"/></default>
    <default class="knee"><joint range="-2.6 -0.5"/></default>
    <default class="hip">
      <geom type="sphere" size="0.042" mass="0.5" conaffinity="0"/>
    </default>
    <default class="thigh">
      <geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.021" mass="0.65" rgba="0.85 0.86 0.88 1"/>
    </default>
    <default class="shank">
      <geom type="capsule" fromto="0 0 0 0 0 -0.19" size="0.012" mass="0.15" conaffinity="0"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0 0 -0.21" size="0.022" mass="0.05" rgba="0.1 0.1 0.1 1"/>
    </default>
  </default>

  <worldbody>
    <geom name="floor" type="plane" size="0 0 0.1" contype="1" conaffinity="0" rgba="0.5 0.5 0.5 1"/>
    <body name="base" pos="0 0 0.45">
      <freejoint/>
      <geom type="box" size="0.19 0.08 0.045" mass="4.6" rgba="0.93 0.5 0.13 1"/>
      <geom type="box" pos="0.23 0 0.025" size="0.04 0.04 0.025" mass="0" conaffinity="0"/>
      <body name="front_left_hip" pos="0.21 0.07 0">
        <joint name="front_left_roll" class="roll"/>
        <geom class="hip"/>
        <body name="front_left_thigh" pos="0 0.07 0">
          <joint name="front_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_left_shank" pos="0 0 -0.2">
            <joint name="front_left_knee" class="knee"/>
            <geom class="shank"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.21 -0.07 0">
        <joint name="front_right_roll" class="roll"/>
        <geom class="hip"/>
        <body name="front_right_thigh" pos="0 -0.07 0">
          <joint name="front_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_right_shank" pos="0 0 -0.2">
            <joint name="front_right_knee" class="knee"/>
            <geom class="shank"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.21 0.07 0">
        <joint name="rear_left_roll" class="roll"/>
        <geom class="hip"/>
        <body name="rear_left_thigh" pos="0 0.07 0">
          <joint name="rear_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_left_shank" pos="0 0 -0.2">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="shank"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.21 -0.07 0">
        <joint name="rear_right_roll" class="roll"/>
        <geom class="hip"/>
        <body name="rear_right_thigh" pos="0 -0.07 0">
          <joint name="rear_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_right_shank" pos="0 0 -0.2">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="shank"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <motor joint="front_left_roll"/>
    <motor joint="front_left_pitch"/>
    <motor joint="front_left_knee"/>
    <motor joint="front_right_roll"/>
    <motor joint="front_right_pitch"/>
    <motor joint="front_right_knee"/>
    <motor joint="rear_left_roll"/>
    <motor joint="rear_left_pitch"/>
    <motor joint="rear_left_knee"/>
    <motor joint="rear_right_roll"/>
    <motor joint="rear_right_pitch"/>
    <motor joint="rear_right_knee"/>
  </actuator>

  <keyframe>
    <key name="home" qpos="0 0 0.31 1 0 0 0  0 0.8 -1.55  0 0.8 -1.55  0 0.8 -1.55  0 0.8 -1.55"/>
  </keyframe>
</mujoco>
