// Draws one row of a scene with three.js. A row has a `look`, `assets`, and `pose(body)` and `aim(number)`.
"use strict";

const GHOST_COLOUR = [0.25, 0.75, 1, 0.3];
const SKY_DISTANCE = 0.7; // Of the farthest that is drawn.
const MAX_SHADOW_PIXELS = 2048;

const vector = (values) => new THREE.Vector3(...values);

function matrixOf([x, y, z, w, ...axis], scale = [1, 1, 1]) {
  return new THREE.Matrix4().compose(vector([x, y, z]), new THREE.Quaternion(...axis, w), vector(scale));
}

/** A camera with an aim, which is a position, a direction and up, and a lens of resources/scenes.py. */
function cameraAt([place, forward, up], { window, isOrthographic }, look) {
  const camera = new THREE.Camera(),
    [near, far] = [look.near * look.extent, look.far * look.extent];
  if (isOrthographic) camera.projectionMatrix.makeOrthographic(...window, near, far);
  else camera.projectionMatrix.makePerspective(...window.map((side) => side * near), near, far);
  camera.position.copy(place);
  camera.up.copy(up);
  camera.lookAt(place.clone().add(forward));
  camera.updateMatrixWorld();
  return camera;
}

/** The shapes of one episode. */
class Shapes extends THREE.Group {
  constructor(isGhost) {
    super();
    this.isGhost = isGhost;
  }

  arrange(row) {
    if (row.look !== this.look || row.assets.key !== this.assetsKey) this.dress(row);
    this.children.forEach((shape, at) => {
      const body = row.look.shape_body[at];
      shape.matrix.copy(shape.inBody);
      if (body >= 0) shape.matrix.premultiply(matrixOf(row.pose(body)));
    });
  }

  dress({ look, assets }) {
    Object.assign(this, { look, assetsKey: assets.key });
    this.keep(look.shape_kind.length);
    look.shape_kind.forEach((kind, at) => {
      const shape = this.children[at] ?? this.add(newShape()).children[at],
        [x, y, z] = look.shape_size[at];
      const far = look.far * look.extent,
        scales = { [PLANE]: [x || far, y || far, 1], [SPHERE]: [x, x, x], [CYLINDER]: [x, x, y] };
      const scale = scales[kind] ?? (kind in UNIT_SHAPES ? [x, y, z] : [1, 1, 1]);
      if (kind === CAPSULE && shape.capsuleSize !== `${x} ${y}`) {
        shape.capsule?.dispose();
        Object.assign(shape, { capsuleSize: `${x} ${y}`, capsule: capsuleGeometry(x, y) });
      }
      const stored = (kind === MESH ? assets.meshes : assets.terrains)?.[look.shape_asset[at]],
        geometry = kind === CAPSULE ? shape.capsule : (UNIT_SHAPES[kind] ?? stored);
      let surface = surfaceOf(look, at, assets.textures, geometry, scale);
      const isShown = surface.colour[3] > 0 && !(this.isGhost && kind === PLANE);
      if (this.isGhost) surface = { ...PLAIN_SURFACE, colour: GHOST_COLOUR, emission: 0.4 };
      Object.assign(shape, { kind, geometry, surface, isShown, inBody: matrixOf(look.shape_pose[at], scale) });
      setUniforms(shape.material.uniforms, surface);
    });
  }

  /** Frees all but the first shapes. */
  keep(count) {
    for (const shape of this.children.slice(count)) {
      shape.removeFromParent().material.dispose();
      shape.capsule?.dispose();
    }
  }
}

class Stage {
  /** All stages share one context, since a browser allows few, and so that an asset goes to the GPU once. */
  static start() {
    const canvas = element("canvas"),
      context = canvas.getContext("webgl2", { alpha: false });
    if (!context) throw new Error("The 3D view needs WebGL, which this browser lacks or has switched off.");
    const depthTexture = Object.assign(new THREE.DepthTexture(), { compareFunction: THREE.LessEqualCompare });
    depthTexture.minFilter = depthTexture.magFilter = THREE.LinearFilter;
    const offset = { polygonOffset: true, polygonOffsetFactor: 2, polygonOffsetUnits: 8 };
    return {
      renderer: new THREE.WebGLRenderer({ canvas, context }),
      shadows: new THREE.WebGLRenderTarget(1, 1, { depthTexture }),
      reflection: new THREE.WebGLRenderTarget(),
      depthOnly: new THREE.MeshBasicMaterial({ colorWrite: false, side: THREE.DoubleSide, ...offset }),
    };
  }

  constructor() {
    Object.assign(this, (Stage.shared ??= Stage.start()));
    Object.assign(this, { shapes: new Shapes(false), ghosts: new Shapes(true), sky: newShape() });
    this.scene = new THREE.Scene().add(this.shapes, this.ghosts, this.sky);
    Object.assign(this.sky, { geometry: UNIT_SHAPES[SPHERE], renderOrder: 1 }).material.side = THREE.BackSide;
  }

  /** Returns a canvas that holds the picture until the next is drawn. `ghost` is another episode's row, or null. */
  draw(row, ghost, aim, lens, width, height) {
    const { renderer, shapes, ghosts } = this;
    if (renderer.getContext().isContextLost()) throw new Error("The browser has stopped WebGL. Reload the page.");
    if (renderer.domElement.width !== width || renderer.domElement.height !== height) {
      renderer.setSize(width, height, false);
    }
    shapes.arrange(row);
    if (ghost) ghosts.arrange(ghost);
    for (const shape of [...shapes.children, ...ghosts.children]) {
      const isFromBelow = shape.kind === PLANE && planeOf(shape).distanceToPoint(aim[0]) < 0,
        transparent = isFromBelow || shape.surface.colour[3] < 0.995;
      const side = isFromBelow ? THREE.DoubleSide : THREE.FrontSide;
      if (transparent !== shape.material.transparent) shape.material.needsUpdate = true;
      Object.assign(shape.material, { transparent, depthWrite: !transparent, side, forceSinglePass: true });
    }
    ghosts.visible = this.sky.visible = false;
    const caster = this.light(row, aim[1]);
    this.reflect(row.look, aim, lens, width, height);
    this.castShadows(row.look, caster);
    this.placeSky(row, aim[0]);
    // What stands in the same place in both episodes, such as a table, has no ghost.
    ghosts.visible = Boolean(ghost);
    ghosts.children.forEach((shape, at) => {
      const twin = shapes.children[at],
        isAlike = twin && (shape.geometry === twin.geometry || shape.kind === CAPSULE);
      shape.visible = shape.isShown && !(isAlike && shape.matrix.equals(twin.matrix));
    });
    this.render(null, cameraAt(aim, lens, row.look), () => true);
    return renderer.domElement;
  }

  /** Returns the matrix that takes the world to the picture. */
  render(target, camera, isWanted) {
    this.shapes.children.forEach((shape, at) => (shape.visible = shape.isShown && isWanted(shape, at)));
    this.renderer.setRenderTarget(target);
    this.renderer.render(this.scene, camera);
    return camera.projectionMatrix.clone().multiply(camera.matrixWorldInverse);
  }

  /** Sets the lights, and returns the first that casts shadows. */
  light({ look, aim }, direction) {
    const colours = (of) => ({ ambient: of("ambient"), diffuse: of("diffuse"), specular: of("specular") });
    const unused = { place: direction, direction, attenuation: [1, 0, 0], cutoff: 0, exponent: 0, isSpot: false },
      headlight = { ...unused, ...colours((name) => look[`headlight_${name}`]) };
    const others = look.light_is_on.flatMap((isOn, at) => {
      const own = (name) => look[`light_${name}`][at],
        [place, direction] = aim(look.cameras.length + at),
        angle = (own("cutoff") * Math.PI) / 180;
      const spot = { attenuation: own("attenuation"), cutoff: Math.cos(angle), angle, exponent: own("exponent") },
        kind = { isSpot: !own("is_directional"), casts: own("casts_shadow") && look.shadow_pixels };
      return isOn ? [{ place, direction: direction.normalize(), ...colours(own), ...spot, ...kind }] : [];
    });
    const lit = [...(look.headlight_is_on ? [headlight] : []), ...others].slice(0, MAX_LIGHTS),
      lights = Array.from({ length: MAX_LIGHTS }, (_, at) => lit[at] ?? headlight);
    this.shadows.setSize(...Array(2).fill(clamp(look.shadow_pixels, 1, MAX_SHADOW_PIXELS)));
    this.renderer.initRenderTarget(this.shadows);
    setUniforms(LIGHTING, { lights, lightCount: lit.length, shadowLight: -1, shadowMap: this.shadows.depthTexture });
    return lit.find(({ casts }) => casts);
  }

  castShadows(look, light) {
    if (!light) return;
    const spread = Math.tan(Math.min(light.angle * look.shadow_scale, 1.4)),
      half = light.isSpot ? spread : look.shadow_clip * look.extent;
    const lens = { window: [-half, half, half, -half], isOrthographic: !light.isSpot },
      camera = cameraAt([light.place, light.direction, vector([0, 1, 0])], lens, look);
    this.scene.overrideMaterial = this.depthOnly;
    const casts = (shape, at) => shape.kind !== PLANE && !look.shape_is_marker[at],
      toShadow = this.render(this.shadows, camera, casts);
    this.scene.overrideMaterial = null;
    setUniforms(LIGHTING, { toShadow, shadowLight: LIGHTING.lights.value.indexOf(light) });
  }

  /** Draws what the first reflecting plane, or top of a box, shows. */
  reflect(look, [place, ...directions], lens, width, height) {
    const shines = ({ kind, surface, material }) =>
      (kind === PLANE || kind === BOX) && surface.reflectance > 0 && !material.transparent;
    const mirror = this.shapes.children.find(shines);
    for (const shape of this.shapes.children) shape.material.uniforms.reflects.value = shape === mirror;
    if (!mirror) return;
    const plane = planeOf(mirror),
      [left, right, ...upright] = lens.window;
    const behind = place.clone().addScaledVector(plane.normal, -2 * plane.distanceToPoint(place)),
      aim = [behind, ...directions.map((direction) => direction.clone().reflect(plane.normal))];
    const camera = cameraAt(aim, { ...lens, window: [-right, -left, ...upright] }, look);
    this.reflection.setSize(width, height);
    setUniforms(LIGHTING, { mirror: [...plane.normal, plane.constant], mirrorMap: null });
    setUniforms(LIGHTING, { inMirror: true, dimming: mirror.surface.reflectance });
    const toMirror = this.render(this.reflection, camera, (shape) => shape !== mirror);
    setUniforms(LIGHTING, { inMirror: false, dimming: 1, toMirror, mirrorMap: this.reflection.texture });
  }

  placeSky({ look, assets }, eye) {
    const cubeMap = assets.textures?.find(({ userData }) => userData.kind === SKY),
      distance = SKY_DISTANCE * look.far * look.extent;
    const ground = cubeMap && look.haze > 0 && this.shapes.children.find(({ surface }) => surface.isHazy);
    this.sky.visible = Boolean(cubeMap);
    this.sky.matrix.makeScale(distance, distance, distance).setPosition(eye);
    setUniforms(this.sky.material.uniforms, { ...PLAIN_SURFACE, mapping: AS_SKY, cubeMap, emission: 1, isHazy: true });
    const horizon = [distance, ground ? planeOf(ground).distanceToPoint(eye) : 0];
    setUniforms(LIGHTING, { horizon, haze: [...look.haze_color.slice(0, 3), look.haze] });
  }

  close() {
    this.shapes.keep(0);
    this.ghosts.keep(0);
    this.sky.material.dispose();
  }
}

/** A plane's surface, or a box's top. */
function planeOf({ kind, matrix }) {
  return new THREE.Plane(vector([0, 0, 1]), kind === BOX ? -1 : 0).applyMatrix4(matrix);
}
