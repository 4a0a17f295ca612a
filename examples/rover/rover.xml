<!-- Four splayed legs that end in wheels. The actuators are listed legs first, which is not the joints' order. -->
<mujoco model="rover">
  <option timestep="0.005" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" armature="0.005"/>
    <default class="leg">
      <joint range="-100 100"/>
      <geom type="capsule" size="0.015" fromto="0 0 0 0 0 -0.25" mass="0.1" contype="0" conaffinity="0"/>
    </default>
    <default class="wheel"><geom size="0.05" mass="0.2" rgba="0.2 0.2 0.2 1"/></default>
  </default>
  <worldbody>
    <body name="base" pos="0 0 1">
      <freejoint/>
      <geom type="box" size="0.2 0.1 0.03" mass="4"/>
      <site name="imu" pos="0.1 0.05 0"/>
      <body name="front_left" pos="0.2 0.15 0">
        <joint name="leg_fl" class="leg"/><geom class="leg"/>
        <body name="fl" pos="0 0 -0.25"><joint name="wheel_fl"/><geom class="wheel"/></body>
      </body>
      <body name="front_right" pos="0.2 -0.15 0">
        <joint name="leg_fr" class="leg"/><geom class="leg"/>
        <body name="fr" pos="0 0 -0.25"><joint name="wheel_fr"/><geom class="wheel"/></body>
      </body>
      <body name="back_left" pos="-0.2 0.15 0">
        <joint name="leg_bl" class="leg"/><geom class="leg"/>
        <body name="bl" pos="0 0 -0.25"><joint name="wheel_bl"/><geom class="wheel"/></body>
      </body>
      <body name="back_right" pos="-0.2 -0.15 0">
        <joint name="leg_br" class="leg"/><geom class="leg"/>
        <body name="br" pos="0 0 -0.25"><joint name="wheel_br"/><geom class="wheel"/></body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="leg_fl" gear="10" ctrlrange="-1 1"/>
    <motor joint="leg_fr" gear="10" ctrlrange="-1 1"/>
    <motor joint="leg_bl" gear="10" ctrlrange="-1 1"/>
    <motor joint="leg_br" gear="10" ctrlrange="-1 1"/>
    <motor joint="wheel_fl" ctrlrange="-0.5 0.5"/>
    <motor joint="wheel_fr" ctrlrange="-0.5 0.5"/>
    <motor joint="wheel_bl" ctrlrange="-0.5 0.5"/>
    <motor joint="wheel_br" ctrlrange="-0.5 0.5"/>
  </actuator>
  <sensor>
    <velocimeter name="velocity" site="imu"/>
    <gyro name="gyro" site="imu"/>
  </sensor>
</mujoco>
