// The data of a report: scripts in its folder, each of which calls `receive`. LiveSource describes the methods.
"use strict";

function receive(resource) {
  document.currentScript.received = fromJson(JSON.stringify(resource));
}

class ReportSource {
  pictureFiles = new Recent(16);
  tables = new Recent(1);
  players = new Map(SETTINGS.players.map((card) => [`${card.episode} ${card.run}`, card]));

  async site() {
    return SETTINGS.site;
  }

  async overview(tag, measure) {
    if (tag && !SETTINGS.site.tags.includes(tag)) throw new Error(`No run of this report has the tag "${tag}".`);
    const at = SETTINGS.overviews.findIndex(([by, value]) => (by ?? "") === tag && (value ?? "") === measure);
    if (at < 0) throw new Error(`This report cannot show "${measure}" in these groups. rollbook serve may.`);
    return this.load(`overview${at}`);
  }

  async episodes(fields) {
    const table = await this.tables.get("episodes", async () => {
      const { columns, findings, leftOut } = await this.load("episodes");
      for (const name in findings) findings[name] = await unpackAll(findings[name]);
      return new ReportTable(await unpackAll(columns), findings, leftOut, (choice) => this.hasPlayer(choice));
    });
    return table.page(fields);
  }

  hasPlayer({ run, episode }) {
    return this.players.has(`${episode} ${run}`);
  }

  async episode({ run, episode, agent }) {
    const card = this.players.get(`${episode} ${run}`);
    if (!card) {
      const error = new Error(`This report has no player for episode ${episode} of run "${run}". To get one, run`);
      throw Object.assign(error, { command: commandForPlayer({ run, episode }) });
    }
    const position = agent ? card.agents.indexOf(agent) : 0;
    return { ...(await this.load(`${card.folder}/agent${position}`)), base: card.folder, related: SETTINGS.players };
  }

  part(header, name) {
    return this.load(`${header.base}/${name}`);
  }

  asset(header, key) {
    return this.load(`asset-${key}`);
  }

  pictures(header, { key, perFile }, rows) {
    const picture = async (row) => {
      const path = `${header.base}/pictures-${key}-${Math.floor(row / perFile)}`;
      const files = await this.pictureFiles.get(path, () => this.load(path));
      if (!files[row % perFile]) return null;
      const image = await createImageBitmap(new Blob([bytesOf(files[row % perFile])]));
      return [image, 0, 0, image.width, image.height];
    };
    return Promise.all(rows.map(picture));
  }

  async load(name) {
    return (await loadScript(name, (script) => script.received)).received;
  }
}

function commandForPlayer(choice) {
  return commandFor("report", choice, "-o", `episode${choice.episode}`);
}
