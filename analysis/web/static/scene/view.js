// The 3D view of a pane. It reads the tiles of resources/scenes.py, and loads three.js only once it is needed.
"use strict";

const SCENE_SCRIPTS = ["vendor/three/three.min", "scene/assets", "scene/surface", "scene/stage"];
const MAX_SCENE_SIDE = 1600;

class SceneView {
  static assets = new Recent(24, (items) => items.forEach((item) => item.dispose()));
  static scripts = new Recent(SCENE_SCRIPTS.length);

  /** All panes have the same camera. */
  static setCamera(camera) {
    player.change({ ...Object.fromEntries(CAMERA_FIELDS.map((name) => [name, ""])), ...camera });
  }

  tiles = new Recent(6);
  root = fromTemplate("scene");

  constructor(header) {
    Object.assign(this, { header, canvas: this.part("canvas"), picker: this.part("select") });
    this.picker.onchange = () => {
      const choice = JSON.parse(this.picker.value);
      SceneView.setCamera(choice.lookat ? this.orbitFields("") : choice);
    };
    this.part(".ghost input").onchange = ({ target }) => player.change({ ghost: target.checked ? 1 : "" });
    this.resizing = new ResizeObserver(() => this.width >= 0 && this.width !== this.canvas.clientWidth && player.update());
    this.resizing.observe(this.canvas);
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  async start() {
    for (const name of SCENE_SCRIPTS) await SceneView.scripts.get(name, () => loadScript(name));
    if (this.stage) return;
    this.stage = new Stage();
    // The controls move a stand-in for the camera. Where they put it goes to the address, and is drawn from there.
    const handle = new THREE.PerspectiveCamera();
    handle.up.set(0, 0, 1);
    this.controls = new THREE.OrbitControls(handle, this.canvas);
    Object.assign(this.controls, { minPolarAngle: DEGREE, maxPolarAngle: 179 * DEGREE, minDistance: 0.001 });
    this.controls.addEventListener("change", () => SceneView.setCamera(this.orbitFields(this.followed)));
  }

  /** The rows of the tile that holds a step, each null or as `Stage` takes it but for the assets. */
  tile(step) {
    const index = Math.floor(step / this.header.scene.tileRows);
    return this.tiles.get(index, async () => {
      const { looks, motion } = await unpackAll(await source.part(this.header, `scene-${index}`));
      let [look, end] = [{}, 0];
      return looks.map((changes) => {
        if (!changes) return null;
        if (Object.keys(changes).length) look = { ...look, ...changes };
        const [poses, aims] = [end, end + 7 * look.bodies.length],
          numbers = (start, count) => motion.subarray(start, start + count);
        end = aims + 9 * (look.cameras.length + look.light_is_on.length);
        const aim = (at) => [0, 3, 6].map((part) => vector(numbers(aims + 9 * at + part, 3)));
        return { look, aim, pose: (body) => numbers(poses + 7 * body, 7) };
      });
    });
  }

  isLeftOut(step) {
    const [start, stop] = this.header.scene.gap;
    return start <= step && step < stop;
  }

  /** A step's row with its assets, or null. */
  async row(step) {
    const { header } = this,
      { tileRows } = header.scene,
      isKept = (one) => one <= header.steps && !this.isLeftOut(one);
    if (!isKept(step)) return null;
    const loading = this.tile(step),
      coming = step + Math.max(tileRows / 2, player.stride);
    if (player.playing && isKept(coming)) this.tile(coming);
    const [rows] = await Promise.all([loading, this.start()]),
      row = rows[step % tileRows];
    if (!row) return null;
    const load = async ([kind, key]) => {
      const make = async (item) => ASSET_MAKERS[kind](await unpackAll(item)),
        fetch = async () => Promise.all((await source.asset(header, key, step)).map(make));
      return [kind, await SceneView.assets.get(key, fetch)];
    };
    const assets = Object.fromEntries(await Promise.all(Object.entries(row.look.assets).map(load)));
    return { ...row, assets: { ...assets, key: JSON.stringify(row.look.assets) } };
  }

  /** Loads a step, and returns the function that shows it. */
  async prepare(wanted) {
    const { steps } = this.header,
      step = Math.min(wanted, steps);
    const other = player.panes[0].scene === this && player.panes[1]?.scene,
      hasGhost = Boolean(other && fields.get("ghost"));
    try {
      // The other pane says why, if its row cannot be read.
      const [row, ghost] = await Promise.all([this.row(step), hasGhost ? other.row(wanted).catch(() => null) : null]);
      let absence = wanted > steps ? `Ended at step ${whole(steps)}` : "";
      if (!row && this.isLeftOut(step)) absence ||= "This step's scene is left out of the report";
      if (!row) absence ||= step === steps ? "The final pose was not recorded" : "No pose at this step";
      return () => {
        this.part(".ghost").hidden = !other;
        this.part(".ghost input").checked = hasGhost;
        try {
          const remarks = row ? [...this.draw(row, ghost), hasGhost && !ghost && "no ghost at this step"] : [];
          this.caption(absence, row && step, remarks);
        } catch (error) {
          this.caption(error.message, null);
        }
      };
    } catch (error) {
      return () => this.caption(error.message, null);
    }
  }

  /** Without a step, the picture is cleared. */
  caption(absence, step, remarks = []) {
    if (this.controls) this.controls.enabled = step !== null;
    if (step === null) this.canvas.getContext("2d").clearRect(0, 0, this.canvas.width, this.canvas.height);
    this.part(".absence").textContent = absence;
    this.part(".shown").textContent = step === null ? "" : `step ${whole(step)}`;
    this.part(".losses").textContent = this.part(".losses").title = remarks.filter(Boolean).join(", ");
  }

  /** Returns remarks on what the picture lacks. */
  draw(row, ghost) {
    const { canvas, controls } = this,
      { look } = row,
      aspect = look.view_size[0] / look.view_size[1];
    this.root.style.setProperty("--aspect", aspect);
    this.width = canvas.clientWidth;
    const width = Math.round(clamp(this.width * devicePixelRatio, 1, MAX_SCENE_SIDE * Math.min(aspect, 1))),
      height = Math.ceil(width / aspect);
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const { aim, lens, target, followed, choice, argument, unknown } = placeCamera(row);
    canvas.getContext("2d").drawImage(this.stage.draw(row, ghost, aim, lens, width, height), 0, 0);
    Object.assign(this, { followed, argument });
    controls.enablePan = !followed;
    controls.object.position.copy(aim[0]);
    controls.target.copy(target);
    offer(this.picker, cameraOptions(look), JSON.stringify(choice));
    return [unknown, look.leftOut.length && `without ${look.leftOut.join(" and ")}`];
  }

  /** The address's fields for where the controls are. They follow a body, if it is named. */
  orbitFields(body) {
    const { target, object } = this.controls,
      { x, y, z } = target.clone().sub(object.position);
    const short = (value, digits) => Number(value.toFixed(digits));
    return {
      azimuth: short(Math.atan2(y, x) / DEGREE, 1),
      elevation: short(Math.atan2(z, Math.hypot(x, y)) / DEGREE, 1),
      distance: short(Math.hypot(x, y, z), 4),
      ...(body ? { body } : { lookat: [...target].map((value) => short(value, 4)).join() }),
    };
  }

  close() {
    this.resizing.disconnect();
    this.controls?.dispose();
    this.stage?.close();
  }
}
