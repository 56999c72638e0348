// Lets a script in any folder import the packages installed here, and `midstream-client`.
import { registerHooks } from "node:module";

const CLIENT = new URL("../../src/midstream/client/browser/client.js", import.meta.url).href;

registerHooks({
  resolve(specifier, context, nextResolve) {
    if (specifier === "midstream-client") return nextResolve(CLIENT, context);
    const isPackage = /^[@\w][^:]*$/.test(specifier);
    if (!isPackage || context.parentURL?.includes("/node_modules/")) {
      return nextResolve(specifier, context);
    }
    return nextResolve(specifier, { ...context, parentURL: import.meta.url });
  },
});
