// Resolves the address's fields to a camera on one row of a scene.
"use strict";

const ORBIT_FIELDS = ["azimuth", "elevation", "distance", "lookat", "body"]; // As in the camera of `analysis.draw`.
const CAMERA_FIELDS = ["camera", ...ORBIT_FIELDS];
const OWN_CAMERA = "environment";
const TRACKING_ELEVATION = -20;
const DEGREE = Math.PI / 180;

/**
 * Gives the `aim` and `lens`, the `target` that dragging turns it about, the name of the body that is `followed`, the
 * `choice` in the list, and the `argument` for `analysis.draw`. If the scene lacks what is named, `unknown` says so.
 */
function placeCamera(row) {
  const { look } = row,
    [camera, body] = [fields.get("camera"), fields.get("body")];
  const lacksBody = body && !look.bodies.includes(body);
  if (!camera && !lacksBody && ORBIT_FIELDS.some((name) => fields.get(name))) return freeCamera(row, body);
  const named = look.cameras.findLastIndex(({ name }) => (name ?? OWN_CAMERA) === camera),
    unknown = named < 0 && (camera ? `no camera "${camera}"` : body && `no body "${body}"`);
  return { ...storedCamera(row, named < 0 ? look.firstCamera : named), unknown };
}

function storedCamera({ look, aim, pose }, number) {
  const lens = look.cameras[number],
    { name, follows } = lens,
    [place, forward] = aim(number);
  const middle = vector(name ? look.center : look.view_orbit.slice(3)),
    ahead = place.clone().addScaledVector(forward, Math.max(middle.sub(place).dot(forward), look.extent / 10));
  const target = follows ? vector(pose(look.bodies.indexOf(follows))) : ahead;
  return { aim: aim(number), lens, target, followed: follows, choice: { camera: name ?? OWN_CAMERA }, argument: name };
}

/** What the fields leave out is as in the environment's own free camera. */
function freeCamera({ look, pose }, body) {
  const given = (text, usual) => (Number.isFinite(parseFloat(text)) ? parseFloat(text) : usual),
    usual = look.view_orbit;
  const azimuth = given(fields.get("azimuth"), usual[0]),
    elevation = given(fields.get("elevation"), body ? TRACKING_ELEVATION : usual[1]),
    distance = given(fields.get("distance"), body ? look.track_distance : usual[2]),
    lookat = usual.slice(3).map((value, at) => given(fields.get("lookat")?.split(",")[at], value));
  const [forward, up] = [elevation, elevation + 90].map((angle) => {
    const [turn, tilt] = [azimuth * DEGREE, angle * DEGREE];
    return vector([Math.cos(tilt) * Math.cos(turn), Math.cos(tilt) * Math.sin(turn), Math.sin(tilt)]);
  });
  const target = vector(body ? pose(look.bodies.indexOf(body)) : lookat),
    aim = [target.clone().addScaledVector(forward, -distance), forward, up];
  const argument = { azimuth, elevation, distance, ...(body ? { body } : { lookat }) };
  return { aim, lens: look.freeLens, target, followed: body, choice: body ? { body } : { lookat: true }, argument };
}

/** The label of each choice in the list of cameras, and its fields as JSON. */
function cameraOptions({ cameras, bodies }) {
  return [
    ["the environment's", { camera: OWN_CAMERA }],
    ["orbit", { lookat: true }],
    ...cameras.slice(1).map(({ name }) => [name, { camera: name }]),
    ...bodies.filter(Boolean).map((body) => [`follow ${body}`, { body }]),
  ].map(([label, camera]) => [label, JSON.stringify(camera)]);
}
