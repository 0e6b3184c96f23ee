// The player's speed, the masks' opacity, which charts are expanded, and the camera, as fields of the address.
"use strict";

/**
 * A field that is absent leaves its setting as it is, so that a link to another episode keeps the user's choices.
 * The camera is reset, since that episode may be of another scene.
 */
function applyPreferences(fields) {
  const speed = [...byId("speed").options].find(({ value }) => value === fields.get("speed")),
    opacity = parseFloat(fields.get("opacity"));
  if (speed) speed.selected = true;
  if (!Number.isNaN(opacity)) View.setOpacity(clamp(opacity, 0, 1));
  SceneView.readFields(fields);
  for (const name of fields.getAll("expand")) Chart.setExpanded(name, true);
  for (const name of fields.getAll("collapse")) Chart.setExpanded(name, false);
}

/** The fields for the settings that are not at their defaults. */
function preferenceFields() {
  const changed = player.charts().filter((chart) => chart.root.open !== chart.startsOpen);
  const names = (open) => [...new Set(changed.filter(({ root }) => root.open === open).map(({ name }) => name))];
  return {
    speed: byId("speed").value === "1" ? "" : byId("speed").value,
    opacity: View.opacity === DEFAULT_OPACITY ? "" : View.opacity,
    expand: names(true),
    collapse: names(false),
    ...SceneView.fields,
  };
}
