"""What makes a bare model recognisable in a picture. None of it changes the physics."""

from typing import Any

import mujoco
import numpy as np

from td3_serve._sim.binding import Binding

_GEOM = mujoco.mjtGeom
_SHOWN_GROUPS = 3  # MuJoCo draws groups 0 to 2
_SHELL, _BONE = [0.93, 0.56, 0.2, 1], [0.25, 0.28, 0.34, 1]
_PLAIN = [0.5, 0.5, 0.5, 1]  # a geom's colour by default


def _add_surroundings(spec: Any, model: Any) -> None:
    textures, builtin = mujoco.mjtTexture, mujoco.mjtBuiltin
    if int(textures.mjTEXTURE_SKYBOX) not in model.tex_type:
        sky = spec.add_texture(name="td3_sky", type=textures.mjTEXTURE_SKYBOX, width=32, height=192)
        sky.builtin, sky.rgb1, sky.rgb2 = builtin.mjBUILTIN_GRADIENT, [0.7, 0.8, 0.95], [1, 1, 1]
    if not model.nlight:
        sun = spec.worldbody.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
        sun.dir, sun.diffuse, sun.castshadow = [-0.4, 0.3, -1], [0.45] * 3, False
        spec.visual.headlight.ambient, spec.visual.headlight.diffuse = [0.4] * 3, [0.35] * 3
    # Without a pattern on the floor, a tracking camera shows no motion.
    tiles = spec.add_texture(name="td3_tiles", type=textures.mjTEXTURE_2D, width=256, height=256)
    tiles.builtin, tiles.rgb1, tiles.rgb2 = builtin.mjBUILTIN_CHECKER, [0.8] * 3, [0.68, 0.7, 0.73]
    floor = spec.add_material(name="td3_floor", texuniform=True, texrepeat=[2, 2], specular=0)
    floor.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = tiles.name
    for geom in spec.geoms:
        if geom.type == _GEOM.mjGEOM_PLANE and not geom.material:
            geom.material = floor.name


def _add_skeleton(spec: Any, model: Any, bodies: Any, thickness: float) -> None:
    """Sites, since they have no mass: a bone to each child, and flesh where geoms give none."""
    for body in bodies:
        add_site, geoms = spec.bodies[body].add_site, model.geom_bodyid == body
        children = np.flatnonzero(model.body_parentid == body)
        for end in [*model.body_pos[children], *model.geom_pos[geoms]]:
            if np.linalg.norm(end) > thickness / 10:
                bone = {"fromto": [0, 0, 0, *end], "size": [thickness, 0, 0]}
                add_site(type=_GEOM.mjGEOM_CAPSULE, rgba=_BONE, group=0, **bone)
        if not model.body_mass[body]:
            continue
        # The ellipsoid that has the body's inertia, a little slimmer.
        inertia = model.body_inertia[body]
        radii = 0.8 * np.sqrt(
            2.5 * (inertia.sum() - 2 * inertia).clip(1e-12) / model.body_mass[body]
        )
        if model.geom_rbound[geoms].max(initial=0) < radii.max() / 3:
            place = {"pos": model.body_ipos[body], "quat": model.body_iquat[body], "size": radii}
            add_site(type=_GEOM.mjGEOM_ELLIPSOID, rgba=_SHELL, group=0, **place)


def _robot_bodies(model: Any, binding: Binding) -> Any:
    joints = [drive.joint for drive in binding.drives if drive.joint is not None]
    roots = model.body_rootid[model.jnt_bodyid[joints]] if joints else model.body_rootid[1:]
    return np.flatnonzero(np.isin(model.body_rootid, roots))


def _bounds(model: Any, data: Any, bodies: Any) -> tuple[Any, float]:
    """The middle of these bodies, and the diagonal of the box around them."""
    geoms = np.isin(model.geom_bodyid, bodies)
    centres, radii = data.geom_xpos[geoms], model.geom_rbound[geoms, None] / 2
    points = np.vstack([data.xpos[bodies], data.xipos[bodies], centres - radii, centres + radii])
    return (points.min(0) + points.max(0)) / 2, max(float(np.linalg.norm(np.ptp(points, 0))), 0.01)


def dress(spec: Any, model: Any, binding: Binding) -> None:
    """Adds to `spec`, of which `model` was compiled."""
    bodies, data = _robot_bodies(model, binding), mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    size = _bounds(model, data, bodies)[1]
    _add_surroundings(spec, model)
    is_shown = np.isin(model.geom_bodyid, bodies) & (model.geom_group < _SHOWN_GROUPS)
    if (model.geom_type[is_shown] == int(_GEOM.mjGEOM_MESH)).any():
        return
    _add_skeleton(spec, model, bodies, size / 70)
    for geom in (geom for body in bodies for geom in spec.bodies[body].geoms):
        if not is_shown.any():  # it has only its collision shapes
            geom.group = 0
        if not geom.material and (geom.rgba == _PLAIN).all():
            geom.rgba = _SHELL


def aim(camera: Any, model: Any, data: Any, binding: Binding) -> None:
    """From the robot's front right. It follows a robot that can move away."""
    camera.lookat, size = _bounds(model, data, _robot_bodies(model, binding))
    camera.distance, camera.azimuth, camera.elevation = 1.7 * size, 120, -15
    if binding.free_joint is not None:
        camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, binding.base
