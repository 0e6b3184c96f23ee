// Makes three.js's geometries and textures, from the assets of resources/scenes.py and for the simple shapes.
"use strict";

const [PLANE, TERRAIN, SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH] = Array(8).keys();
const SKY = 2; // A kind of texture.
const MIN_SMOOTH_COSINE = 0.8; // A corner whose normal is further from its face's is on a sharp edge.

const upright = (geometry) => geometry.rotateX(Math.PI / 2); // three.js has y up, and a scene z.

const UNIT_SHAPES = {
  [PLANE]: new THREE.PlaneGeometry(2, 2),
  [SPHERE]: upright(new THREE.SphereGeometry(1, 28, 16)),
  [CYLINDER]: upright(new THREE.CylinderGeometry(1, 1, 2, 28)),
  [BOX]: new THREE.BoxGeometry(2, 2, 2),
};
UNIT_SHAPES[ELLIPSOID] = UNIT_SHAPES[SPHERE];

function capsuleGeometry(radius, halfLength) {
  return upright(new THREE.CapsuleGeometry(radius, 2 * halfLength, 6, 24));
}

/** For each kind of asset, what makes one of its items. */
const ASSET_MAKERS = {
  meshes(mesh) {
    const corners = (name, width) => {
      const rows = mesh[`face_${name}`],
        values = new Float32Array(rows.length * width);
      for (let at = 0; at < values.length; at++) values[at] = mesh[name][rows[(at / width) | 0] * width + (at % width)];
      return new THREE.BufferAttribute(values, width);
    };
    const geometry = new THREE.BufferGeometry().setAttribute("position", corners("vertices", 3));
    if (mesh.uvs) geometry.setAttribute("uv", corners("uvs", 2));
    geometry.computeVertexNormals();
    const [{ normal }, smooth] = [geometry.attributes, corners("normals", 3)],
      [own, faces] = [new THREE.Vector3(), new THREE.Vector3()];
    for (let at = 0; at < normal.count; at++) {
      const cosine = own.fromBufferAttribute(smooth, at).dot(faces.fromBufferAttribute(normal, at));
      if (cosine >= MIN_SMOOTH_COSINE) normal.copyAt(at, smooth, at);
    }
    return geometry;
  },

  /** A box, whose top is moved to the heights. */
  terrains({ heights, grid: [rows, columns], size: [halfX, halfY, top, base] }) {
    const geometry = new THREE.BoxGeometry(2, 2, 2, columns - 1, rows - 1).toNonIndexed(),
      { position } = geometry.deleteAttribute("uv").attributes;
    const nearest = (place, count) => Math.round(((place + 1) / 2) * (count - 1));
    for (let at = 0; at < position.count; at++) {
      const [x, y] = [position.getX(at), position.getY(at)],
        height = heights[nearest(y, rows) * columns + nearest(x, columns)];
      position.setXYZ(at, x * halfX, y * halfY, position.getZ(at) > 0 ? top * height : -base);
    }
    geometry.computeVertexNormals();
    return geometry;
  },

  textures({ kind, isSrgb, width, height, pixels }) {
    const face = (at) => {
      const start = (at * width * height) % pixels.length; // One face stands for all six.
      return new THREE.DataTexture(new Uint8Array(pixels.buffer, 4 * start, 4 * width * height), width, height);
    };
    return Object.assign(kind ? new THREE.CubeTexture([0, 1, 2, 3, 4, 5].map(face)) : face(0), {
      ...(kind ? {} : { wrapS: THREE.RepeatWrapping, wrapT: THREE.RepeatWrapping }),
      userData: { kind },
      colorSpace: isSrgb ? THREE.SRGBColorSpace : THREE.NoColorSpace,
      generateMipmaps: true,
      minFilter: THREE.LinearMipmapLinearFilter,
      magFilter: THREE.LinearFilter,
      needsUpdate: true,
    });
  },
};
