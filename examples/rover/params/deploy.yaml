# In the format of unitree_rl_lab. The policy beside it is one layer, set by hand: it holds the legs still, and turns
# the wheels at the commanded speed.
joint_ids_map: [2, 3, 0, 1, 4, 5, 6, 7]
step_dt: 0.02
stiffness: [40, 40, 40, 40, 0, 0, 0, 0]
damping: [1, 1, 1, 1, 0.2, 0.2, 0.2, 0.2]
default_joint_pos: [0.4, 0.4, -0.4, -0.4, 0, 0, 0, 0]
actions:
  JointPositionAction:
    scale: [0.25, 0.25, 0.25, 0.25]
    offset: [0.4, 0.4, -0.4, -0.4]
    joint_ids: [0, 1, 2, 3]
  JointVelocityAction:
    scale: [10, 10, 10, 10]
    offset: [0, 0, 0, 0]
    joint_ids: [4, 5, 6, 7]
observations:
  velocity_commands:
    scale: [1, 1, 1]
  projected_gravity:
    scale: [1, 1, 1]
  joint_vel_rel:
    params: {asset_cfg: {joint_ids: !!python/object/apply:builtins.slice [null, null, null]}}
    scale: [0.05, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05]
  last_action:
    scale: [1, 1, 1, 1, 1, 1, 1, 1]
