// Loads plotly.js: as a file from the server, which the browser caches, or else from the kernel.

// The file that ezpz_nb's server extension serves, or null where there is none.
async function plotlyFromServer(model) {
  const settings = jupyterLabKernel(model)?.serverSettings;
  if (!settings) return null;
  const headers = settings.token ? { Authorization: `token ${settings.token}` } : {};
  try {
    const response = await fetch(`${settings.baseUrl.replace(/\/$/, "")}/ezpz_nb/plotly.js`, { headers });
    // A proxy may answer with its login page.
    const isScript = response.ok && response.headers.get("Content-Type")?.includes("javascript");
    return isScript ? await response.text() : null;
  } catch {
    return null;
  }
}

function askForPlotly(model) {
  return new Promise((resolve) => {
    model.on("msg:custom", ({ library }, buffers) => {
      if (library) resolve(buffers[0]);
    });
    model.send({ topic: "library" });
  });
}

async function plotlyFromKernel(model) {
  const compressed = model.get("library") ?? (await askForPlotly(model));
  return new Response(new Blob([compressed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function loadPlotly(model) {
  const source = (await plotlyFromServer(model)) ?? (await plotlyFromKernel(model));
  if (model.get("library")) {
    // A kernel that cannot answer during a cell has put it in the widget's state, where it would slow a reload.
    model.set("library", null);
    model.save_changes();
  }
  const module = { exports: {} };
  const usersPlotly = globalThis.Plotly;
  new Function("module", "exports", "define", source)(module, module.exports);
  globalThis.Plotly = usersPlotly; // the user's own figures may need another version
  return module.exports;
}
