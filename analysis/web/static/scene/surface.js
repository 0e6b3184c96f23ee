// The material of every shape. Scenes are lit by OpenGL's classic model, as in MuJoCo, and no material of three.js is.
"use strict";

const MAX_LIGHTS = 8;
const [UNMAPPED, BY_PLACE, BY_UV, BY_DIRECTION, AS_SKY] = Array(5).keys(); // How a texture is laid on.

const VERTEX_SHADER = `
  uniform vec3 mapScale, mapShift;
  uniform vec2 endless; // 1 along each axis in which a plane has no end, and so stays under the camera.
  uniform int mapping;
  varying vec3 place, facing, mapped;

  void main() {
    mat3 axes = mat3(modelMatrix);
    vec3 squares = vec3(dot(axes[0], axes[0]), dot(axes[1], axes[1]), dot(axes[2], axes[2]));
    // It is a little off centre: without a GPU, Chromium misplaces a corner that is exactly beside the camera.
    vec3 under = (cameraPosition - modelMatrix[3].xyz) * axes / squares + vec3(.013, .029, 0);
    vec3 local = position + vec3(endless, 0) * under;
    place = (modelMatrix * vec4(local, 1)).xyz;
    facing = axes * (normal / squares);
    mapped = mapping == ${BY_UV} ? vec3(uv, 0) : local * mapScale + mapShift;
    if (mapping == ${AS_SKY}) mapped = vec3(local.x, local.z, -local.y);
    gl_Position = projectionMatrix * viewMatrix * vec4(place, 1);
  }`;

const FRAGMENT_SHADER = `
  struct Light { vec3 place, direction, ambient, diffuse, specular, attenuation; float cutoff, exponent; bool isSpot; };
  uniform Light lights[${MAX_LIGHTS}];
  uniform int lightCount, shadowLight, mapping;
  uniform vec4 colour, mirror, haze; // The mirror is a plane. The haze has a colour, and a width.
  uniform vec2 horizon; // The sky's distance, and the camera's height over the ground.
  uniform float emission, specular, shininess, dimming;
  uniform bool reflects, inMirror, isHazy;
  uniform mat4 toShadow, toMirror;
  uniform sampler2D flatMap, mirrorMap;
  uniform samplerCube cubeMap;
  uniform highp sampler2DShadow shadowMap;
  varying vec3 place, facing, mapped;

  vec3 shine(Light light, vec3 base, vec3 normal, vec3 toEye) {
    vec3 toLight = -light.direction;
    float strength = 1.;
    if (light.isSpot) {
      float range = distance(light.place, place);
      toLight = (light.place - place) / range;
      float cosine = -dot(toLight, light.direction);
      strength = cosine < light.cutoff ? 0. : pow(max(cosine, 1e-6), light.exponent);
      strength /= dot(light.attenuation, vec3(1, range, range * range));
    }
    float slant = max(dot(normal, toLight), 0.);
    float gloss = slant > 0. ? pow(max(dot(normal, normalize(toLight + toEye)), 1e-6), 128. * shininess) : 0.;
    return strength * (base * (light.ambient + slant * light.diffuse) + gloss * specular * light.specular);
  }

  vec3 seenBy(mat4 camera) {
    vec4 seen = camera * vec4(place, 1);
    return seen.xyz / max(seen.w, 1e-9) / 2. + .5;
  }

  void main() {
    vec4 texel = vec4(1);
    if (mapping >= ${BY_DIRECTION}) texel = texture(cubeMap, mapped);
    else if (mapping != ${UNMAPPED}) texel = texture(flatMap, mapped.xy);
    float overMirror = dot(mirror, vec4(place, 1));
    if (inMirror && overMirror < 0.) discard;

    vec3 base = colour.rgb * dimming, normal = normalize(facing), toEye = normalize(cameraPosition - place);
    vec3 lit = base * (emission + (lightCount == 0 ? .3 : 0.)), shaded = vec3(0);
    if (mapping != ${AS_SKY}) for (int at = 0; at < lightCount; at++) {
      vec3 own = shine(lights[at], base, normal, toEye);
      if (at == shadowLight && colour.a > .995) shaded = min(own, 1.);
      else lit += own;
    }
    if (shaded != vec3(0)) {
      vec3 seen = seenBy(toShadow);
      if (seen == clamp(seen, 0., 1.)) shaded *= textureLod(shadowMap, seen, 0.);
    }
    vec3 rgb = (min(lit, 1.) + shaded) * texel.rgb;
    if (reflects && dot(normal, mirror.xyz) > .99) rgb += textureLod(mirrorMap, seenBy(toMirror).xy, 0.).rgb;
    if (isHazy && horizon.y > 0.) {
      // A band that is densest where the ground meets the sky, and ends at the height of the eye.
      float drop = toEye.z / length(toEye.xy) * horizon.x / horizon.y;
      float height = (1. - drop * (1. - haze.a)) / (1. + max(drop, 0.) * haze.a), peak = haze.a / (1. + haze.a);
      rgb = mix(rgb, haze.rgb, clamp(min(height / peak, (1. - height) / (1. - peak)), 0., 1.));
    }
    float clear = 1. - colour.a * texel.a * (gl_FrontFacing ? 1. : .3);
    gl_FragColor = vec4(rgb, 1. - clear * clear); // MuJoCo draws what is transparent twice.
  }`;

const PLAIN_SURFACE = {
  ...{ colour: [1, 1, 1, 1], emission: 0, specular: 0.5, shininess: 0.5, reflects: false, isHazy: false },
  ...{ mapping: UNMAPPED, flatMap: null, cubeMap: null, mapScale: [1, 1, 1], mapShift: [0, 0, 0], endless: [0, 0] },
};

/** The uniforms that all shapes share. They are set for each picture. */
const LIGHTING = {};

function setUniforms(uniforms, values) {
  for (const [name, value] of Object.entries(values)) (uniforms[name] ??= {}).value = value;
}

setUniforms(LIGHTING, {
  ...{ lights: [], lightCount: 0, haze: [0, 0, 0, 0], horizon: [0, 0] },
  ...{ shadowLight: -1, shadowMap: null, toShadow: new THREE.Matrix4() },
  ...{ mirror: [0, 0, 0, 0], mirrorMap: null, toMirror: new THREE.Matrix4(), inMirror: false, dimming: 1 },
});

/** A shape that is placed by its `matrix`. */
function newShape() {
  const shaders = { vertexShader: VERTEX_SHADER, fragmentShader: FRAGMENT_SHADER };
  const shape = new THREE.Mesh(undefined, new THREE.ShaderMaterial({ ...shaders, uniforms: { ...LIGHTING } }));
  return Object.assign(shape, { matrixAutoUpdate: false, frustumCulled: false });
}

/** The uniforms of one of a look's shapes. `scale` is that of its geometry. */
function surfaceOf(look, shape, textures, geometry, scale) {
  const [kind, size, colour, material] = ["kind", "size", "color", "material"].map((of) => look[`shape_${of}`][shape]);
  const endless = [0, 1].map((axis) => Number(kind === PLANE && size[axis] <= 0));
  const surface = { ...PLAIN_SURFACE, colour, endless, isHazy: endless.every(Boolean) };
  if (material < 0) return surface;
  const own = (name) => look[`material_${name}`][material];
  for (const name of ["emission", "specular", "shininess", "reflectance"]) surface[name] = own(name);
  if (String(colour) === "0.5,0.5,0.5,1") surface.colour = own("color");
  const texture = textures?.[own("texture")];
  if (!texture) return surface;
  if (texture.isCubeTexture) {
    const mapScale = own("repeats_per_metre") && kind !== CAPSULE ? size : [1, 1, 1];
    return { ...surface, mapping: BY_DIRECTION, cubeMap: texture, mapScale };
  }
  if (kind === MESH && geometry.attributes.uv) return { ...surface, mapping: BY_UV, flatMap: texture };
  const halves = [size[0] || 1, size[kind === SPHERE || kind === CAPSULE || kind === CYLINDER ? 0 : 1] || 1],
    repeats = halves.map((half, axis) => own("repeat")[axis] * (own("repeats_per_metre") ? half : 1));
  const [u, v] = repeats.map((count, axis) => (count * scale[axis]) / halves[axis] / 2),
    fromCorner = look.tiles_from_corner && kind === PLANE && !endless.includes(1);
  const mapShift = [...repeats.map((count) => (fromCorner ? count / 2 : -0.5)), 0];
  return { ...surface, mapping: BY_PLACE, flatMap: texture, mapScale: [u, -v, 0], mapShift };
}
